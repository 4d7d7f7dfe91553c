"""A real Airflow on loopback, installed in an environment of its own. The demo and the live tests run it."""

import hashlib
import json
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from uv import find_uv_bin

from backfills.errors import PlainError
from dashboard.config import environment
from dashboard.runtime.supervisor import Child, Stopping, Supervisor
from scheduler.airflow.api.rest import Api, ApiError

VERSION = "3.3.2"
FILES = Path(__file__).with_name("airflow_files")
REQUIREMENTS = FILES / "requirements.txt"
USERNAME = "admin"

Found = TypeVar("Found")


class LocalAirflow:
    def __init__(
        self,
        supervisor: Supervisor,
        home: Path,
        dags: Path,
        *,
        database_url: str = "",
        options: Mapping[str, str] | None = None,
        venv: Path | None = None,
    ) -> None:
        """`options` are Airflow's, as in `CORE__PARALLELISM`. The default database is SQLite."""
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.supervisor, self.home, self.dags = supervisor, home, dags
        self.database_url = database_url or f"sqlite:///{home / 'airflow.db'}"
        self.password_file = home / "admin_password"
        self.password = environment.lasting_secret(self.password_file)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.options = dict(options or {})
        pins = hashlib.sha256(REQUIREMENTS.read_bytes()).hexdigest()[:8]
        python = f"py{sys.version_info.major}{sys.version_info.minor}"
        self.venv = venv or environment.cache() / f"airflow-{VERSION}-{python}-{pins}"

    @property
    def is_installed(self) -> bool:
        return (self.venv / "installed").exists() and (self.venv / "bin/python").exists()

    def install(self) -> None:
        """Install Airflow into its environment.

        uv shows its progress on the terminal. An interrupted install is done again.
        """
        uv = find_uv_bin()
        create = [uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, str(self.venv)]
        self.supervisor.run(Child("create Airflow's environment", create))
        sync = [uv, "pip", "sync", "--compile-bytecode", "--python", str(self.venv), str(REQUIREMENTS)]
        self.supervisor.run(Child(f"install Airflow {VERSION}", sync))
        (self.venv / "installed").touch()

    def migrate(self) -> None:
        if self.database_url.startswith("sqlite"):
            shutil.copytree(FILES / "for_sqlite", self.home, dirs_exist_ok=True)
        self.supervisor.run(self._child("prepare Airflow's database", "db", "migrate"))

    def start(self, *, triggerer: bool = False) -> None:
        """Start Airflow's processes. Returns once the API answers and the scheduler has a heartbeat."""
        self._start_api_server()
        self.supervisor.start(self._child("Airflow DAG processor", "dag-processor"))
        if triggerer:
            self.supervisor.start(self._child("Airflow triggerer", "triggerer", "--skip-serve-logs"))
        with self.api() as api:
            # A task that starts before the API server answers fails.
            self.wait_for("Airflow's API", lambda: api.call("GET", "/version"))
            self.supervisor.start(self._child("Airflow scheduler", "scheduler", "--skip-serve-logs"))
            self.wait_for(
                "Airflow to start",
                lambda: api.call("GET", "/monitor/health")["scheduler"]["status"] == "healthy",
            )

    def _start_api_server(self) -> None:
        passwords = self.home / "simple_auth_manager_passwords.json.generated"
        passwords.touch(mode=0o600)
        passwords.write_text(json.dumps({USERNAME: self.password}))
        self.supervisor.start(self._child("Airflow API server", "api-server"))

    def api(self) -> Api:
        return Api(self.url, username=USERNAME, password=self.password)

    def wait_for(self, what: str, probe: Callable[[], Found | None], seconds: float = 300) -> Found:
        """The first true answer of `probe`. Until then, an API error counts as "not yet"."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            try:
                if found := probe():
                    return found
            except ApiError:
                pass
            if self.supervisor.stopping.wait(0.5):
                raise Stopping
        raise PlainError(f"Waited {seconds:g} s for {what}. Airflow's logs are in {self.home}.")

    def _child(self, name: str, *arguments: str) -> Child:
        command = [str(self.venv / "bin/airflow"), *arguments]
        return Child(name, command, env=self._environment(), log=self.home / f"{arguments[0]}.log")

    def _environment(self) -> dict[str, str]:
        options = {
            "DATABASE__SQL_ALCHEMY_CONN": self.database_url,
            "CORE__DAGS_FOLDER": str(self.dags),
            "CORE__LOAD_EXAMPLES": "False",
            "CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
            "CORE__PARALLELISM": "4",
            "CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "CORE__SIMPLE_AUTH_MANAGER_USERS": f"{USERNAME}:admin",
            "API__HOST": "127.0.0.1",
            "API__PORT": str(self.port),
            "API__BASE_URL": self.url,
            "API__WORKERS": "1",
            "API_AUTH__JWT_SECRET": environment.lasting_secret(self.home / "jwt_secret"),
            "API_AUTH__JWT_ISSUER": "airflow",
            "DAG_PROCESSOR__PARSING_PROCESSES": "1",
            **self.options,
        }
        # Whoever runs this may have a real Airflow's settings in their shell. It must never see them.
        foreign = ("AIRFLOW", "BACKFILLWATCH_", "DJANGO_", "PYTHONPATH", "VIRTUAL_ENV", "DATABASE_URL")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        return {
            **inherited,
            "AIRFLOW_HOME": str(self.home),
            "PATH": f"{self.venv / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}",
            "NO_PROXY": "127.0.0.1",
            **{f"AIRFLOW__{name}": value for name, value in options.items()},
        }


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    return port
