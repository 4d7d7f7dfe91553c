"""Runs the `backfillwatch` command as a user would, in processes of its own."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx

from tests.support.waiting import wait_for

PASSWORD = "a password for tests"
COMMAND = str(Path(sys.executable).with_name("backfillwatch"))


class Product:
    def __init__(self, folder):
        self.folder, self.home, self.log = folder, folder / "home", folder / "up.log"
        self.env = {name: value for name, value in os.environ.items() if name != "DJANGO_SETTINGS_MODULE"}
        self.env |= {"BACKFILLWATCH_HOME": str(self.home), "BACKFILLWATCH_ADMIN_PASSWORD": PASSWORD}
        self.process = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.process:
            self.stop()
            print(self.log.read_text())  # pytest shows it if the test failed.

    def run(self, *arguments, **env):
        command = [COMMAND, *map(str, arguments)]
        options = {"env": self.env | env, "cwd": self.folder, "stdin": subprocess.DEVNULL, "timeout": 300}
        return subprocess.run(command, capture_output=True, text=True, **options)

    def succeed(self, *arguments, **env):
        done = self.run(*arguments, **env)
        assert done.returncode == 0, done.stderr + done.stdout
        return done.stdout

    def findings(self, name):
        return json.loads(self.run("check", name, "--format", "json").stdout or '{"findings": []}')["findings"]

    def up(self, *arguments):
        with self.log.open("w") as log:
            command = [COMMAND, "up", "--port", "0", *arguments]
            self.process = subprocess.Popen(command, env=self.env, cwd=self.folder, stdout=log, stderr=log)
        self.url = self.wait_for_output(r"backfillwatch is at (\S+)")[1]
        assert httpx.get(f"{self.url}/healthz", timeout=60).status_code == 200
        return self

    def wait_for_output(self, pattern, seconds=60):
        def found():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(pattern, self.log.read_text())

        return wait_for(pattern, found, seconds)

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        return self.process.wait(60)

    def descendants(self):
        """Command lines by process id."""
        listing = subprocess.check_output(["ps", "-eww", "-o", "pid=,ppid=,args="], text=True)
        rows = [line.split(None, 2) for line in listing.splitlines()]
        found, parents = {}, {self.process.pid}
        while children := {int(pid): args for pid, parent, args in rows if int(parent) in parents}:
            found |= children
            parents = set(children)
        return found

    def signed_in(self, password=PASSWORD):
        client = httpx.Client(base_url=self.url, timeout=30, follow_redirects=True)
        client.get("/login/")
        token = client.cookies["backfillwatch_csrf"]
        client.post("/login/", data={"username": "admin", "password": password, "csrfmiddlewaretoken": token})
        return client


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "state=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip() not in ("", "Z")
