"""Airflow as companies run it.

It has FAB, Celery on Redis, two schedulers, a triggerer and a Git bundle. Its PostgreSQL is behind PgBouncer, with the
tables in a schema of their own. TEST_AIRFLOW_VENV names its environment, which `make test-production` installs.
"""

import json
import os
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import psycopg
from psycopg.rows import namedtuple_row

from dashboard.demo.local_airflow import USERNAME
from dashboard.runtime.supervisor import Supervisor
from scheduler.airflow import releases
from scheduler.airflow.api.client import Client
from scheduler.connecting import Connection
from tests.support.grants import documented_grants, documented_permissions
from tests.support.real_airflow import RealAirflow, git_bundle
from tests.support.servers import pgbouncer, redis_server

DAGS = Path(__file__).parents[1] / "production/company.py"
SCHEMA, SECRET = "metadata", "hunter2"


class ProductionAirflow(RealAirflow):
    """The product reaches it with no more rights than the manual gives."""

    def connect(self):
        return psycopg.connect(self.owners_url, row_factory=namedtuple_row, options=f"-csearch_path={SCHEMA}")

    @property
    def release(self):
        return releases.numbers(self.client.api.call("GET", "/version")["version"])[:2]

    def connection(self, name, *, by_api=False, user="backfillwatch"):
        return Connection(name, None if by_api else self.readers_url, self.url, user, self.password)

    def add_user(self, name, role):
        """Add a user with the admin's password. Airflow's own command would take seconds for each."""
        self.sql(
            "INSERT INTO ab_user (id, username, first_name, last_name, email, password, active)"
            " SELECT (SELECT max(id) + 1 FROM ab_user), %s, %s, '', %s, password, true"
            " FROM ab_user WHERE username = %s",
            *(name, name, f"{name}@example.com", USERNAME),
        )
        self.sql(
            "INSERT INTO ab_user_role (id, user_id, role_id) SELECT u.id, u.id, r.id FROM ab_user u, ab_role r"
            " WHERE u.username = %s AND r.name = %s",
            *(name, role),
        )

    def add_account(self, name, permissions):
        """Add a user with a role of their own, which has just these permissions."""
        self.sql("INSERT INTO ab_role (id, name) SELECT max(id) + 1, %s FROM ab_role", name)
        self.grant(name, permissions)
        self.add_user(name, name)

    def grant(self, role, permissions):
        """Make these a role's only permissions, each named as in "can read on DAGs"."""
        known = dict(
            self.sql(
                "SELECT replace(a.name, '_', ' ') || ' on ' || r.name, p.id FROM ab_permission_view p"
                " JOIN ab_permission a ON a.id = p.permission_id JOIN ab_view_menu r ON r.id = p.view_menu_id"
            )
        )
        with self.connect() as connection:
            (role_id,) = connection.execute("SELECT id FROM ab_role WHERE name = %s", [role]).fetchone()
            connection.execute("DELETE FROM ab_permission_view_role WHERE role_id = %s", [role_id])
            for name in permissions:
                connection.execute(
                    "INSERT INTO ab_permission_view_role (id, permission_view_id, role_id) VALUES (%s, %s, %s)",
                    [role_id * 100_000 + known[name], known[name], role_id],
                )

    @contextmanager
    def worker(self, queue, processes):
        """Run a Celery worker. Gives its process, which is not restarted."""
        flags = ("--queues", queue, "--concurrency", str(processes), "--celery-hostname", f"{queue}@localhost")
        flags += ("--pid", str(self.home / f"{queue}.pid"), "--without-mingle", "--without-gossip")
        (self.home / f"{queue}.pid").unlink(missing_ok=True)
        child = self._child(f"worker for {queue}", "celery", "worker", "--skip-serve-logs", *flags)
        with Supervisor() as supervisor:
            supervisor.start(child)
            yield supervisor._services[child]

    def prepare(self, direct_url):
        """Make its tables and its admin. A migration holds a lock across transactions, so it goes round PgBouncer."""
        admin = ("--username", USERNAME, "--password", self.password, "--role", "Admin", "--email", "a@example.com")
        for arguments in (("db", "migrate"), ("users", "create", *admin, "--firstname", "a", "--lastname", "a")):
            child = self._child(" ".join(arguments[:2]), *arguments)
            self.supervisor.run(replace(child, env=child.env | {"AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": direct_url}))

    def start(self):
        super().start(triggerer=True)
        self.supervisor.start(self._child("second scheduler", "scheduler", "--skip-serve-logs"))
        threading.Thread(target=self.supervisor.watch, daemon=True).start()
        schedulers = "SELECT 1 FROM job WHERE job_type = 'SchedulerJob' AND state = 'running'"
        self.wait_for("both schedulers", lambda: len(self.sql(schedulers)) == 2)
        self.wait_for("the DAGs", lambda: self.sql("SELECT 1 FROM serialized_dag WHERE dag_id = 'deferring'"))


def _options(home, pooled, broker):
    return {
        "CORE__AUTH_MANAGER": "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager",
        "CORE__EXECUTOR": "CeleryExecutor",
        "CORE__PARALLELISM": "16",
        "CELERY__BROKER_URL": broker,
        "CELERY__RESULT_BACKEND": f"db+postgresql+psycopg2://{pooled}",
        "CELERY__SYNC_PARALLELISM": "1",
        "CELERY__OPERATION_TIMEOUT": "20",
        "DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST": json.dumps([git_bundle(home, DAGS)]),
        "DAG_PROCESSOR__DAG_BUNDLE_STORAGE_PATH": str(home / "bundles"),
        "DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "300",
        "FAB__CACHE_TTL": "1",
        "SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "45",
        "SCHEDULER__SCHEDULER_HEALTH_CHECK_THRESHOLD": "120",
    }


@contextmanager
def production_airflow(home, postgres):
    owners_url = postgres.new_database()
    name = owners_url.rpartition("/")[2]
    with psycopg.connect(owners_url) as connection:
        connection.execute(f"CREATE USER airflow PASSWORD '{SECRET}'; CREATE SCHEMA {SCHEMA} AUTHORIZATION airflow")
        connection.execute(f"ALTER USER airflow SET search_path = {SCHEMA}")
    with ExitStack() as stack:
        port = stack.enter_context(pgbouncer(postgres, connections=15, airflow=SECRET, reader=SECRET))
        pooled = f"airflow:{SECRET}@127.0.0.1:{port}/{name}"
        airflow = ProductionAirflow(
            options=_options(home, pooled, stack.enter_context(redis_server())),
            supervisor=stack.enter_context(Supervisor()),
            home=home,
            dags=home / "dags",
            database_url=f"postgresql+psycopg2://{pooled}",
            venv=Path(os.environ["TEST_AIRFLOW_VENV"]),
        )
        airflow.owners_url = owners_url
        airflow.readers_url = f"postgresql://reader:{SECRET}@127.0.0.1:{port}/{name}?options=-csearch_path%3D{SCHEMA}"
        airflow.prepare(airflow.database_url.replace(f":{port}/", f":{postgres.port}/"))
        stack.enter_context(airflow.worker("default", processes=3))
        airflow.start()
        airflow.client = Client(stack.enter_context(airflow.api()))
        for statement in documented_grants("PostgreSQL", "reader", optional=True, release=airflow.release):
            airflow.sql(statement)
        airflow.sql(f"GRANT USAGE ON SCHEMA {SCHEMA} TO reader")
        airflow.add_account("backfillwatch", documented_permissions(airflow.release))
        yield airflow
