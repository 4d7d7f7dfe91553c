"""A production installation with work under way, and what must still be true of it after any fault.

| Deployment | Reached by | Has |
|---|---|---|
| production | database | A real Airflow's rows, with 14 findings. One of them has a subscriber |
| ledger | database and API | An ordered backfill that is always under way |
| remote | API | A stranded backfill, and the native backfills that tests launch |
"""

import json
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime

import psycopg

from dashboard.cli.up import WORKER_THREADS
from tests.faults.proxies import Gateway, Relay, SlowMailServer
from tests.support.airflow_database import AirflowDatabase
from tests.support.fake_airflow import FakeAirflow, day
from tests.support.product import Product
from tests.support.servers import Postgres, Redis
from tests.support.waiting import wait_for

WORKERS = ("worker-1", "worker-2")
TRIGGER = "POST /airflow/api/v2/dags/orders/dagRuns"
CREATE = "POST /airflow/api/v2/backfills"
FIRST_DAY = -1500
# A backfill of the snapshot whose one fault is six stranded runs.
DAG, BACKFILL = "refunds_sync", 37
# A finding that resolves and comes back between two looks must not go unseen.
AUDIT = """
    CREATE TABLE audit (id serial, finding bigint, is_resolved bool);
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO audit VALUES (DEFAULT, NEW.id, NEW.resolved_at IS NOT NULL); RETURN NEW; END';
    CREATE TRIGGER audit AFTER UPDATE ON backfills_finding FOR EACH ROW
        WHEN (OLD.resolved_at IS DISTINCT FROM NEW.resolved_at) EXECUTE FUNCTION audit()
"""
COPY_DEPLOYMENT = """
    INSERT INTO backfills_deployment
    SELECT copy.*
    FROM backfills_deployment d, generate_series(1, %s::int) n, jsonb_populate_record(d, jsonb_build_object(
        'id', nextval('backfills_deployment_id_seq'), 'name', name || '-' || n, 'leased_until', NULL
    )) copy WHERE d.name = %s
"""
# Runs every `backfillwatch` command, which saves a start of Django for each.
SHELL = """
import json, sys
from django.db import connections
from dashboard.cli import main
answers, sys.stdout = sys.stdout, sys.stderr
for line in sys.stdin:
    print(main(json.loads(line)), file=answers, flush=True)
    connections.close_all()
"""


class Stack:
    def __init__(self, folder, cleanup):
        enter = cleanup.enter_context
        self.our_server, self.their_server, self.redis = enter(Postgres()), enter(Postgres()), enter(Redis())
        self.mail_server, self.url = enter(SlowMailServer()), self.our_server.new_database()
        self.ledger, self.remote = enter(Gateway(FakeAirflow())), enter(Gateway(FakeAirflow()))
        self.relay = enter(Relay(self.their_server.port))
        self.production = self.new_airflow("af332_2_open")
        self.ledger_database = self.new_airflow("af332_6_natural_two_schedulers", rows=False)
        self.quiet = self.new_airflow("af332_6_natural_two_schedulers", rows=False)
        self.ledger.airflow.publish(self.ledger_database)
        self.stranded_runs = [run.id for run in self.production.rows("dag_run", backfill_id=BACKFILL, state="queued")]
        self.changes, self.launches, self.processes = [], 0, {}
        self._stepped_at = self._mails_judged = 0
        self.product = Product(folder)
        self.product.env |= {
            "DATABASE_URL": self.url,
            "REDIS_URL": self.redis.url,
            "EMAIL_URL": self.mail_server.url,
            "PYTHONWARNINGS": "ignore:You're running the worker",
            "BACKFILLWATCH_ALERT_GRACE": "0",
            "BACKFILLWATCH_API_BUDGET": "100",
            "BACKFILLWATCH_STATEMENT_TIMEOUT": "18",
        }
        options = {"env": self.product.env, "cwd": folder, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        log = enter((folder / "commands.log").open("a"))
        self._shell = enter(subprocess.Popen([sys.executable, "-P", "-c", SHELL], stderr=log, text=True, **options))
        cleanup.callback(self._shell.kill)
        cleanup.callback(lambda: [self.kill(name) for name in list(self.processes)])
        self._begin()

    def _begin(self):
        order = {"from_date": day(1).isoformat(), "to_date": day(3).isoformat(), "reprocess_behavior": "none"}
        stranded = self.remote.airflow.create_backfill(order | {"max_active_runs": 1, "run_backwards": False})
        stranded.is_paused, stranded.completed_at = True, stranded.created_at
        self.commands(
            ["connect", "production", "--database", self.relay.url_of(self.production.url)],
            ["connect", "ledger", "--database", self.ledger_database.url, "--api", self.ledger.url],
            ["connect", "remote", "--api", self.remote.url],
            ["subscribe", "ada@example.com", "--dag", DAG],
        )
        for name in (*WORKERS, "beat"):
            self.start(name)
        dates = ["--from", f"{day(FIRST_DAY):%F}", "--to", f"{day(0):%F}"]
        self.commands(["sync"], ["create", "ledger", "orders", *dates, "--ordered", "--max-active-runs", "1", "--yes"])
        self.until("the first mail and the first trigger", lambda: self.mail_server.received and self.triggers())
        self.sql(AUDIT)
        ((self.ordered,),) = self.sql("SELECT id FROM backfills_backfill WHERE is_ordered")
        self.first_rows = self.rows()
        assert len(self.sql("SELECT 1 FROM backfills_finding WHERE resolved_at IS NULL")) == 14 + 1
        ((self.finding,),) = self.sql(
            "SELECT finding_id FROM backfills_alert a JOIN backfills_telling ON alert_id=a.id"
        )

    # Processes.

    def start(self, name):
        command = [sys.executable, "-P", "-m", "celery", "--quiet"]
        if name in WORKERS:
            command += ["--app=dashboard.worker", "worker", "--pool=threads", f"--concurrency={WORKER_THREADS}"]
            command += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        else:
            command += ["--app=dashboard.beat", "beat"]
        # Its token tells a gateway, and its application name tells PostgreSQL, which process is calling.
        env = self.product.env | {"BACKFILLWATCH_TOKEN_COMMAND_LEDGER": f"echo {name}", "PGAPPNAME": name}
        with (self.product.folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(command, env=env, cwd=self.product.folder, stdout=log, stderr=log)

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def commands(self, *commands):
        for words in commands:
            print(json.dumps(words), file=self._shell.stdin, flush=True)
            assert self._shell.stdout.readline() == "0\n", (self.product.folder / "commands.log").read_text()

    def logs(self):
        return "\n".join(f"--- {log.name}\n{log.read_text()[-6000:]}" for log in self.product.folder.glob("*.log"))

    # Airflow, and the people who use it.

    def new_airflow(self, snapshot, **options):
        return AirflowDatabase(self.their_server.new_database()).load(snapshot, **options)

    @contextmanager
    def connected(self, name, *arguments, copies=0):
        """More deployments, which are left alone after the block."""
        self.commands(["connect", name, *arguments])
        self.sql(COPY_DEPLOYMENT, copies, name)
        try:
            yield
        finally:
            theirs = "IN (SELECT id FROM backfills_deployment WHERE starts_with(name, %s))"
            for table, key in {"deployment": "id", "notifier": "deployment_id", "backfill": "deployment_id"}.items():
                self.sql(f"UPDATE backfills_{table} SET due_at = NULL, lease_token = NULL WHERE {key} {theirs}", name)

    def until(self, what, probe):
        """Ledger's scheduler works while we wait."""

        def step_and_probe():
            if time.monotonic() - self._stepped_at > 0.25:
                with self.ledger.lock:
                    self.ledger.airflow.schedule()
                    self.ledger.airflow.publish(self.ledger_database)
                self._stepped_at = time.monotonic()
            return probe()

        return wait_for(what, step_and_probe, 120)

    def change_production(self):
        """Resolves the subscriber's finding, or brings it back. Either calls for exactly one mail."""
        resolves = not (self.changes and self.changes[-1])
        state, ids = "success" if resolves else "queued", ", ".join(map(str, self.stranded_runs))
        self.production.sql(f"UPDATE dag_run SET state = '{state}' WHERE id IN ({ids})")
        self.changes.append(resolves)

    def launch_native(self):
        with self.remote.lock:
            for run in self.remote.airflow.in_state("queued"):
                if run.backfill_id > 1:
                    self.remote.airflow.end(run)
            for backfill in self.remote.airflow.backfills:
                backfill.completed_at = backfill.completed_at or datetime.now(UTC)
        self.launches += 1
        first, last = (f"{day(10 * self.launches + later):%F}" for later in (0, 2))
        self.commands(["sync", "remote"], ["create", "remote", "orders", "--from", first, "--to", last, "--yes"])

    def triggers(self):
        """The date of each trigger that reached Airflow, even one that it refused as a repeat."""
        bodies = [json.loads(content) for line, content in list(self.ledger.requests) if line == TRIGGER]
        return [datetime.fromisoformat(body["logical_date"]) for body in bodies]

    # Our database.

    def sql(self, statement, *values):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    def deployments(self, column):
        return dict(self.sql(f"SELECT name, {column} FROM backfills_deployment WHERE due_at IS NOT NULL"))

    def now(self):
        return self.sql("SELECT now()")[0][0]

    def rows(self, name="production"):
        """What we hold of a deployment."""
        of = "JOIN backfills_deployment d ON d.id = deployment_id WHERE d.name = %s ORDER BY 1"
        queries = {
            "backfills": "SELECT b.id, airflow_id, removed_at FROM backfills_backfill b",
            # No scheduler works on the snapshot, so its open backfills come to be blocked as time passes.
            "findings": "SELECT f.id, kind FROM (SELECT * FROM backfills_finding WHERE kind <> 'blocked') f",
            "runs": "SELECT r.id, run_id, removed_at FROM backfills_dagrun r JOIN backfills_dag g ON g.id = dag_id",
            "ordinals": f"SELECT r.id, dag_run_id, CASE WHEN airflow_id <> {BACKFILL} THEN outcome END"
            " FROM backfills_backfillrun r JOIN backfills_backfill b ON b.id = backfill_id",
        }
        return {kind: self.sql(f"{query} {of}", name) for kind, query in queries.items()}

    def wait_until_read(self, *names):
        """A whole cycle of each, begun after this call, has gone well."""
        since = self.now()
        # Only cuts short the rest after a good cycle. One that failed must be tried again unaided.
        self.sql("UPDATE backfills_deployment SET due_at = now() WHERE name = 'remote' AND error = ''")

        def are_read():
            read_at = self.deployments("CASE WHEN error = '' THEN mirrored_at END")
            return all(read_at[name] and read_at[name] > since for name in names or read_at)

        self.until("every deployment to be read", are_read)

    # The promises.

    def assert_unharmed(self, *, outages=()):
        """`outages` names the deployments that may have been reported as unreadable since the last call."""
        goal = len(self.triggers()) + 2
        self.wait_until_read()
        self.until("the ordered backfill to go on", lambda: len(self.triggers()) >= goal)
        self.until("the mail about the change", lambda: len(self._finding_mails()) > len(self.changes))
        self._assert_launched_once()
        self._assert_released_once_and_in_order()
        self._assert_mailed_once(outages)
        assert self.rows() == self.first_rows
        audit = "SELECT finding, is_resolved FROM audit JOIN backfills_finding f ON f.id = finding"
        audit += " JOIN backfills_deployment d ON d.id = deployment_id WHERE name <> 'lab' ORDER BY audit.id"
        assert self.sql(audit) == [(self.finding, resolves) for resolves in self.changes]
        assert {name: process.poll() for name, process in self.processes.items()} == dict.fromkeys(self.processes)
        assert "deadlock" not in (self.our_server.folder / "log").read_text()

    def _assert_launched_once(self):
        self.until("actions to end", lambda: not self.sql("SELECT 1 FROM backfills_action WHERE state = 'working'"))
        assert self.sql("SELECT state, message FROM backfills_action WHERE state <> 'done'") == []
        assert [line for line, _ in self.remote.requests].count(CREATE) == self.launches
        remote = self.rows("remote")
        assert (len(remote["backfills"]), len(remote["ordinals"])) == (1 + self.launches, 3 + 3 * self.launches)
        assert len(remote["runs"]) == len(self.remote.airflow.runs)

    def _assert_released_once_and_in_order(self):
        def agrees():
            with self.ledger.lock:
                self.ledger.airflow.publish(self.ledger_database)
                theirs = {run.run_id: run.state for run in self.ledger.airflow.runs.values()}
            released = (
                "SELECT run_id, outcome FROM backfills_backfillrun WHERE backfill_id = %s AND outcome <> 'waiting'"
            )
            ours = self.sql(f"{released} AND (outcome, kept_outcome) <> ('deleted', 'success')", self.ordered)
            mirrored = [run_id for _, run_id, removed_at in self.rows("ledger")["runs"] if not removed_at]
            return dict(ours) == theirs and sorted(mirrored) == sorted(theirs)

        wait_for("the ordered backfill to agree with Airflow", agrees, 120)
        triggers = self.triggers()
        assert triggers == [day(FIRST_DAY + number) for number in range(len(triggers))]
        assert self.sql("SELECT halt_reason FROM backfills_backfill WHERE id = %s", self.ordered) == [("",)]

    def _finding_mails(self):
        subjects = [mail["Subject"] for mail in self.mail_server.received]
        return [subject for subject in subjects if subject.startswith("[production]") and DAG in subject]

    def _assert_mailed_once(self, outages):
        def is_all_sent():
            # A recovery is told only once it has lasted for a while.
            self.sql(
                "UPDATE backfills_alert SET closed_at = closed_at - interval '1 hour'"
                " WHERE kind = 'deployment_unreadable' AND closed_at > now() - interval '1 hour'"
            )
            waiting = "SELECT 1 FROM backfills_mail WHERE state <> 'sent' UNION SELECT 1 FROM backfills_telling"
            return not self.sql(f"{waiting} JOIN backfills_alert a ON a.id = alert_id WHERE finding_id IS NULL")

        self.until("every outage to be reported over, and the outbox to empty", is_all_sent)
        received = self.mail_server.received
        stored = [message_id for (message_id,) in self.sql("SELECT message_id FROM backfills_mail ORDER BY id")]
        assert [mail["Message-ID"].strip() for mail in received] == stored
        assert ["Resolved" in subject for subject in self._finding_mails()] == [False, *self.changes]
        others = [mail["Subject"] for mail in received[self._mails_judged :] if DAG not in mail["Subject"]]
        self._mails_judged = len(received)
        told = Counter((subject.split()[0], subject.endswith("can be read again")) for subject in others)
        assert all(name in outages and told[name, True] == told[name, False] for name, _ in told), others
