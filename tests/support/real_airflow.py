"""One real Airflow on PostgreSQL, shared by the live tests.

TEST_AIRFLOW_VENV names the environment of another release to use instead of the demo's.
"""

import json
import os
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
from psycopg.rows import namedtuple_row

from dashboard.demo.local_airflow import USERNAME, LocalAirflow
from dashboard.runtime.supervisor import Supervisor
from scheduler.airflow.api.client import Client
from scheduler.airflow.api.rest import ApiError
from scheduler.connecting import Connection, connect
from tests.support.rig import Loops
from tests.support.waiting import wait_for

DAGS = Path(__file__).parents[1] / "live/dags"
AWAITED = ("contract", "changing", "hiding", "rates")
IN_GIT = DAGS.with_name("in_git") / "rates.py"


class RealAirflow(LocalAirflow):
    def sql(self, statement, *values):
        with self.connect() as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    def connect(self):
        return psycopg.connect(self.database_url.replace("+psycopg2", ""), row_factory=namedtuple_row)

    @property
    def release(self):
        return self.client.dag("contract").airflow_version[:2]

    def unpause(self, dag_id):
        self.client.set_dag_paused(dag_id, False)

    def executed(self, dag_id):
        record = self.home / f"executed_{dag_id}"
        return record.read_text().split() if record.exists() else []

    def failure_switch(self, dag_id, date):
        return self.home / f"fail_{dag_id}_{date}"

    def switch(self, name, on=True):
        """Flip a file that the DAGs look at, and have Airflow parse the small DAG file at once."""
        (self.home / name).touch() if on else (self.home / name).unlink()
        self._parse("changing")

    def commit(self, text):
        """Make this the DAG file of the Git bundle, and have Airflow fetch it at once. Returns the commit."""
        commit = commit_dags(self.home / "repository", text)
        self._parse("rates")
        return commit

    def _parse(self, dag_id):
        token = self.client.api.call("GET", f"/dags/{dag_id}")["file_token"]
        with suppress(ApiError):  # A request for that file is already waiting.
            self.client.api.call("PUT", f"/parseDagFile/{token}")

    @contextmanager
    def frozen(self, component):
        (process,) = (process for child, process in self.supervisor._services.items() if component in child.name)
        os.killpg(process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(process.pid, signal.SIGCONT)

    def connection(self, name, *, by_api=False):
        return Connection(name, None if by_api else self.database_url, self.url, USERNAME, self.password)

    def connect_product(self, product):
        flags = ("--database", self.database_url, "--api", self.url, "--username", USERNAME, "--password-env", "PW")
        product.succeed("connect", "production", *flags, PW=self.password)


def commit_dags(repository, text):
    def git(*arguments):
        author = ("-c", "user.name=tests", "-c", "user.email=tests@example.com", "-c", "commit.gpgsign=false")
        return subprocess.check_output(["git", *author, *arguments], cwd=repository, text=True).strip()

    repository.mkdir(exist_ok=True)
    (repository / "rates.py").write_text(text)
    git("init", "--quiet", "--initial-branch=main")
    git("add", ".")
    git("commit", "--quiet", "--message=Change the DAG")
    return git("rev-parse", "HEAD")


def git_bundle(home, dag_file):
    commit_dags(home / "repository", dag_file.read_text())
    in_git = {"tracking_ref": "main", "repo_url": str(home / "repository")}
    return {"name": "git", "classpath": "airflow.providers.git.bundles.git.GitDagBundle", "kwargs": in_git}


def _bundles(home):
    """The folder of DAGs, and a Git repository beside it."""
    local = {"name": "dags-folder", "classpath": "airflow.dag_processing.bundles.local.LocalDagBundle", "kwargs": {}}
    # Airflow 3.1 forgets to store the bundles that are listed before a Git one.
    return [git_bundle(home, IN_GIT), local]


@contextmanager
def real_airflow(home, postgres):
    dags = shutil.copytree(DAGS, home / "dags")
    options = {"SCHEDULER__PARSING_CLEANUP_INTERVAL": "5", "DAG_PROCESSOR__STALE_DAG_THRESHOLD": "1"}
    options["DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL"] = "100"  # A test that changes a file asks for its parse.
    options["DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST"] = json.dumps(_bundles(home))
    options["DAG_PROCESSOR__DAG_BUNDLE_STORAGE_PATH"] = str(home / "bundles")
    venv = os.environ.get("TEST_AIRFLOW_VENV")
    with Supervisor() as supervisor:
        database_url = postgres.new_database().replace("postgresql:", "postgresql+psycopg2:")
        airflow = RealAirflow(
            supervisor, home, dags, database_url=database_url, options=options, venv=venv and Path(venv)
        )
        if not (venv or airflow.is_installed):
            airflow.install()
        airflow.migrate()
        airflow.start(triggerer=True)
        threading.Thread(target=supervisor.watch, daemon=True).start()
        with airflow.api() as api:
            airflow.client = Client(api)
            airflow.wait_for("the DAGs", lambda: all(map(airflow.client.dag, AWAITED)))
            yield airflow


class LiveLoops(Loops):
    def __init__(self, airflow, name="production", *, by_api=False):
        super().__init__(connect(airflow.connection(name, by_api=by_api)))
        self.sync()

    def until(self, what, probe):
        wait_for(what, lambda: self.turn() or probe(), seconds=180)
