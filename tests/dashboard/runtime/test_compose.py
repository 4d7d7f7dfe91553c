"""docker-compose.yml without a Docker engine: Compose reads it, and each service runs as a plain process."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import psycopg
import pytest

from dashboard.config import environment
from dashboard.demo.local_airflow import free_port
from tests.support.installing import ROOT
from tests.support.product import PASSWORD, Product
from tests.support.servers import Postgres, program
from tests.support.styles import assert_styled
from tests.support.waiting import wait_for

pytestmark = pytest.mark.servers

SECRETS = {
    "POSTGRES_PASSWORD": secrets.token_hex(32),
    "BACKFILLWATCH_SECRET_KEY": secrets.token_hex(32),
    "BACKFILLWATCH_ADMIN_PASSWORD": PASSWORD,
}


def compose_config(folder, variables):
    shutil.copy(ROOT / "docker-compose.yml", folder)
    (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    compose = shutil.which(environment.cache() / "compose/bin/docker-compose") or program("docker-compose")  # .ci/run
    command = [compose, "config", "--format=json"]
    return subprocess.run(command, cwd=folder, env={"HOME": str(folder)}, capture_output=True, text=True)


@pytest.mark.parametrize("name", SECRETS)
def test_no_secret_has_a_default(tmp_path, name):
    done = compose_config(tmp_path, SECRETS | {name: ""})
    assert done.returncode and f"{name} is missing a value: set it in .env" in done.stderr


class ComposedPostgres(Postgres):
    def __init__(self, service):
        super().__init__()
        self.service = service

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c fsync=off {' '.join(self.service['command'][1:])}"
        self._run("pg_ctl", "start", "--wait", "--log", str(self.folder / "log"), "-o", options)
        user, password = (self.service["environment"][f"POSTGRES_{name}"] for name in ("USER", "PASSWORD"))
        self.sql(f"CREATE ROLE {user} LOGIN PASSWORD '{password}'")
        self.sql(f"CREATE DATABASE {user} OWNER {user}")

    def sql(self, statement):
        with psycopg.connect(f"{self.url}/postgres", autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchone()[0]


class Container:
    """Shares no folder with another. Only the addresses in its environment are changed."""

    def __init__(self, service, folder, addresses):
        folder.mkdir()
        self.service, self.folder, self.log = service, folder, folder / "log"
        self.env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HOME": str(folder)}
        self.env |= {"BACKFILLWATCH_HOME": str(folder / "data")}
        for name, value in service["environment"].items():
            for theirs, ours in addresses.items():
                value = value.replace(theirs, ours)
            self.env[name] = value

    def start(self):
        with self.log.open("w") as log:
            return subprocess.Popen(self.service["command"], env=self.env, cwd=self.folder, stdout=log, stderr=log)

    def is_healthy(self):
        kind, *words = (word.replace("$$", "$") for word in self.service["healthcheck"]["test"])
        command = ["sh", "-c", *words] if kind == "CMD-SHELL" else words
        return succeeds(command, env=self.env, cwd=self.folder)


def succeeds(command, **options):
    return subprocess.run(command, capture_output=True, **options).returncode == 0


@contextmanager
def ended(process):
    with process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


def test_the_services_mirror_a_deployment_and_serve_styled_pages(tmp_path, airflow_db):
    web_port = free_port()
    chosen = {"WEB_PORT": web_port, "BACKFILLWATCH_LOG_FORMAT": "json", "BACKFILLWATCH_LOG_LEVEL": "info"}
    services = json.loads(compose_config(tmp_path, SECRETS | chosen).stdout)["services"]
    assert set(services) == {"postgres", "redis", "migrate", "web", "worker", "beat"}
    assert [(name, port["host_ip"]) for name in services for port in services[name].get("ports", [])] == [
        ("web", "127.0.0.1")
    ]

    with ExitStack() as stack:
        postgres = stack.enter_context(ComposedPostgres(services["postgres"]))
        _, name, *options = services["postgres"]["healthcheck"]["test"]
        assert succeeds([program(name), f"--port={postgres.port}", *options])
        redis_port = str(free_port())  # Only now, or another socket could take it while PostgreSQL starts.
        redis = [*services["redis"]["command"], "--bind", "127.0.0.1", "--port", redis_port]
        stack.enter_context(ended(subprocess.Popen(redis, cwd=tmp_path, stdout=subprocess.DEVNULL)))
        _, name, *options = services["redis"]["healthcheck"]["test"]
        wait_for("Redis", lambda: succeeds([name, "-p", redis_port, *options]))

        addresses = {"postgres:5432": f"127.0.0.1:{postgres.port}", "redis:6379": f"127.0.0.1:{redis_port}"}
        addresses["0.0.0.0"] = "127.0.0.1"

        def containers(*names):
            return [Container(services[name], tmp_path / f"{name}{n}", addresses) for n, name in enumerate(names)]

        migrations = containers("migrate", "migrate")
        at_once = [stack.enter_context(ended(each.start())) for each in migrations]
        assert [each.wait(120) for each in at_once] == [0, 0], [each.log.read_text() for each in migrations]

        running = containers("web", "worker", "worker", "beat")
        assert not any(each.is_healthy() for each in running)
        processes = [stack.enter_context(ended(each.start())) for each in running]
        stack.callback(lambda: print(*(each.log.read_text() for each in running), sep="\n"))
        for each in reversed(running):
            wait_for(f"{each.folder.name} to be healthy", each.is_healthy, 180)

        browser = Product.signed_in(SimpleNamespace(url=f"http://127.0.0.1:{web_port}"))
        form = {"name": "production", "database_url": airflow_db.load("af332_2_open").url}
        browser.post("/deployments/new/", data=form | {"csrfmiddlewaretoken": browser.cookies["backfillwatch_csrf"]})
        wait_for("a worker to mirror", lambda: "will never start" in browser.get("/").text, 240)
        assert_styled(browser, "/", "will never start")
        assert browser.get("/readyz").status_code == 200

        too_large = httpx.post(f"{browser.base_url}/api/v1/plans", content=b" " * 2_000_001)
        assert (too_large.status_code, too_large.json()["error"]["code"]) == (413, "too_large")
        assert httpx.post(f"{browser.base_url}/api/v1/plans", content=iter([b"{}"])).status_code == 411

    assert [each.returncode for each in processes] == [0, 0, 0, 0]
    for each in running:
        lines = [json.loads(line) for line in each.log.read_text().splitlines()]
        assert lines and not [line for line in lines if line["level"] == "error"]
    for each in (*migrations, *running):
        assert not any(secret in each.log.read_text() for secret in SECRETS.values())
        assert not (each.folder / "data/secret_key").exists()
