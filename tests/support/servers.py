"""Private servers on loopback. A missing program fails the tests that need it."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg
import pymysql

from dashboard.config import environment
from dashboard.demo.local_airflow import free_port
from tests.support.waiting import wait_for


def program(*names):
    for name in names:
        debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
        if found := shutil.which(name) or (debian and str(debian[-1])):
            return found
    raise AssertionError(f"{names[0]} is not installed, and `make test-all` needs it.")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Postgres:
    """User postgres needs no password; every other user does. Given a primary, it is that one's replica."""

    def __init__(self, primary=None):
        self.port, self.primary = free_port(), primary
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}"
        self._numbers = itertools.count(1)
        self.user = "nobody" if os.geteuid() == 0 else None  # initdb refuses root.

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="backfillwatch-postgres-"))
        if self.user:
            shutil.chown(self.folder, self.user)
        if self.primary:
            self._run("pg_basebackup", "--dbname", self.primary.url, "-R", "--no-sync", "--checkpoint=fast")
        else:
            self._run("initdb", "--username=postgres", "--no-sync", "--encoding=UTF8", "--locale=C")
        rules = "host all,replication postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        (self.folder / "data/pg_hba.conf").write_text(rules)
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c fsync=off -c max_connections=300"
        self._run("pg_ctl", "start", "--wait", "--log", str(self.folder / "log"), "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "--wait", "--mode=fast")

    def new_database(self):
        name = f"scratch_{next(self._numbers)}"
        with psycopg.connect(f"{self.url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self.url}/{name}"

    def _run(self, name, *arguments):
        command = [program(name), "--pgdata", str(self.folder / "data"), *arguments]
        subprocess.run(command, user=self.user, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def pgbouncer(postgres, *, connections=1, **passwords):
    """In transaction mode, with so many connections for each database and user. Gives its port."""
    port, folder = free_port(), postgres.folder
    users = {"postgres": "", **passwords}
    (folder / "users").write_text("".join(f'"{user}" "{password}"\n' for user, password in users.items()))
    options = f"listen_addr=127.0.0.1 listen_port={port} unix_socket_dir= auth_file={folder}/users"
    options += f" auth_type={'md5' if passwords else 'trust'} pool_mode=transaction default_pool_size={connections}"
    options += " ignore_startup_parameters=extra_float_digits"  # As in Airflow's Helm chart.
    lines = ["[databases]", f"* = host=127.0.0.1 port={postgres.port}", "[pgbouncer]", *options.split()]
    (folder / "pgbouncer.ini").write_text("\n".join(lines))
    command = [program("pgbouncer", "/usr/sbin/pgbouncer"), "--quiet", folder / "pgbouncer.ini"]
    with subprocess.Popen(command, user=postgres.user, cwd=folder) as process:
        try:
            wait_for("PgBouncer", lambda: process.poll() is not None or is_listening(port))
            yield port
        finally:
            process.kill()


class MySQL:
    """User root needs no password. Its defaults are those that a careless reader would trip over."""

    def __init__(self):
        self.port = free_port()
        self.url = f"mysql://root@127.0.0.1:{self.port}"

    def __enter__(self):
        mysqld = shutil.which(environment.cache() / "mysql/bin/mysqld") or program("mysqld")  # See .ci/run.
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="backfillwatch-mysql-")))
            command = [mysqld, "--no-defaults", f"--datadir={self.folder}/data", f"--log-error={self.folder}/log"]
            command += ["--skip-log-bin", "--innodb-flush-log-at-trx-commit=0", "--innodb-doublewrite=OFF"]
            command += ["--innodb-flush-method=nosync", "--performance-schema=OFF"]
            command += ["--user=root"] if os.geteuid() == 0 else []
            subprocess.run([*command, "--initialize-insecure"], check=True)
            command += ["--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={self.folder}/socket"]
            command += ["--mysqlx=OFF", "--default-time-zone=+05:30", "--transaction-isolation=READ-COMMITTED"]
            self.process = stack.enter_context(subprocess.Popen(command))
            stack.callback(self.process.kill)
            wait_for("MySQL", lambda: self.process.poll() is not None or is_listening(self.port))
            assert self.process.poll() is None, (self.folder / "log").read_text()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def sql(self, *statements):
        with pymysql.connect(host="127.0.0.1", port=self.port, user="root", autocommit=True) as connection:
            for statement in statements:
                connection.query(statement)


class Redis:
    """It keeps nothing across a restart."""

    def __init__(self, port=None):
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_for("Redis", lambda: is_listening(self.port))

    def stop(self):
        self._process.kill()
        self._process.wait()


@contextmanager
def redis_server(port=None):
    with Redis(port) as server:
        yield server.url
