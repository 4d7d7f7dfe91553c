"""Measurements made inside a process that has the product's own settings: `python -m tests.benchmarks.probes NAME`."""

import gzip
import json
import os
import resource
import sqlite3
import statistics
import sys
import time
from datetime import timedelta
from functools import partial

import psycopg
from sqlalchemy import Engine, event

from dashboard.cli.startup import start_django
from tests.support.statements import statements

REPEATS = 15


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def first_mirror():
    from backfills.models import Backfill, DagRun, Deployment
    from scheduler.loops import mirror

    started, cpu, unread_until = time.perf_counter(), time.process_time(), [0.0]

    def note_progress(text):
        if unread_until[-1] == 0 and not Backfill.objects.filter(status="reading").exists():
            unread_until.append(time.perf_counter() - started)

    with statements() as sent:
        seconds = timed(lambda: mirror.sync(Deployment.objects.get(), tell=note_progress))
    return {
        "seconds": seconds,
        "cpu": time.process_time() - cpu,
        "backfills_after": unread_until[-1] or seconds,
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "runs": DagRun.objects.count(),
        "of_definitions": sum("FROM serialized_dag" in each for each in sent),
    }


def runs_then_tasks():
    """Cycles as a worker runs them, until every run shows and then until every task does."""
    from django.utils import timezone

    from backfills.models import Backfill, Deployment
    from scheduler.loops import mirror

    def cycles_while(rows):
        while not Backfill.objects.exists() or rows.exists():
            Deployment.objects.update(due_at=timezone.now())
            mirror.step(Deployment.objects.get().pk)

    owed = {"runs": {"status": "reading"}, "tasks": {"tasks_read_upto__isnull": False}}
    return {name: timed(partial(cycles_while, Backfill.objects.filter(**rows))) for name, rows in owed.items()}


def quiet_cycles():
    """The most statements in a cycle that finds nothing, and in a survey at which backfills are swept too."""
    from django.utils import timezone

    from backfills.models import Backfill, Deployment
    from scheduler.loops import mirror

    def count(**cursor):
        deployment = Deployment.objects.get()
        Deployment.objects.update(due_at=timezone.now(), cursor=deployment.cursor | cursor)
        with statements() as sent:
            mirror.step(deployment.pk)
        return len(sent)

    Backfill.objects.update(read_at=timezone.now() - timedelta(days=1))
    return {
        "plain": max(count(surveyed_at=time.time(), examined_at=0) for _ in range(3)),
        "survey": max(count(surveyed_at=0) for _ in range(3)),
    }


def cost_of_following():
    """The seconds of a quiet cycle and of a survey, with and without the look for catch-ups and clears."""
    from unittest import mock

    from django.utils import timezone

    from backfills.models import Backfill, Deployment
    from scheduler.loops import mirror

    def cycle(surveyed_at):
        deployment = Deployment.objects.get()
        Deployment.objects.update(due_at=timezone.now(), cursor=deployment.cursor | {"surveyed_at": surveyed_at})
        Backfill.objects.update(read_at=timezone.now())
        seconds = timed(lambda: mirror.step(deployment.pk))
        assert Deployment.objects.get().error == ""
        return seconds

    def without(surveyed_at):
        idle = {
            "__init__": lambda *_, **named: None,
            "run": lambda _: False,
            "sift_late_dags": lambda *_, **named: False,
        }
        with (
            mock.patch.multiple("scheduler.loops.mirror.following.follower.Follower", **idle),
            mock.patch("scheduler.loops.mirror.following.catchups.note_late_runs", return_value=False),
        ):
            return cycle(surveyed_at)

    found = {}
    for kind, when in (("plain", time.time), ("survey", int)):
        pairs = [(cycle(when()), without(when())) for _ in range(4 * REPEATS)]
        found[kind] = [statistics.median(each) for each in zip(*pairs, strict=True)]
    return found


def bare_copy(airflow_url):
    """The driver alone reads the columns that we mirror, and inserts them into tables with one index each."""
    from django.db import connection

    run = "id, dag_id, run_id, state, run_type, backfill_id, logical_date, partition_key, run_after, queued_at"
    tables = {
        "dag_run": f"{run}, start_date, end_date, clear_number, last_scheduling_decision",
        "backfill_dag_run": "id, backfill_id, dag_run_id, sort_ordinal, logical_date, partition_key, exception_reason",
    }
    on_sqlite = connection.vendor == "sqlite"
    ours = (
        sqlite3.connect(connection.settings_dict["NAME"]) if on_sqlite else psycopg.connect(os.environ["DATABASE_URL"])
    )

    def copy():
        with psycopg.connect(airflow_url) as theirs:
            for table, names in tables.items():
                cursor = theirs.execute(f"SELECT {names} FROM {table}")
                columns = ", ".join(f"{column.name} {column.type_display}" for column in cursor.description)
                ours.execute(f"CREATE TABLE bare_{table} ({columns}, PRIMARY KEY (id))")
                slots = ", ".join(["?" if on_sqlite else "%s"] * len(cursor.description))
                ours.cursor().executemany(f"INSERT INTO bare_{table} VALUES ({slots})", cursor.fetchall())
                ours.commit()

    seconds = timed(copy)
    for table in tables:
        ours.execute(f"DROP TABLE bare_{table}")
    ours.commit()
    return seconds


def page(dag, query=""):
    from django.contrib.auth.models import User
    from django.db import connection
    from django.test import Client
    from django.test.utils import CaptureQueriesContext

    from backfills.models import Backfill

    client = Client(SERVER_NAME="localhost")
    client.force_login(user := User.objects.create_superuser("bench"))
    backfill = Backfill.objects.get(dag__name=dag)
    path = f"/backfills/{backfill.pk}/{query}"

    def changed_page():
        backfill.mark_changed()
        return timed(lambda: client.get(path, headers={"Accept-Encoding": "gzip"}))

    seconds = statistics.median(changed_page() for _ in range(REPEATS))
    response = client.get(path)
    assert response.status_code == 200
    with CaptureQueriesContext(connection) as queries:
        poll = client.get(path, headers={"X-Revision": response["X-Revision"]})
    asked = len(queries)
    user.delete()  # Or `up` would create no admin.
    kilobytes = len(gzip.compress(response.content, 6)) / 1000
    return {"seconds": seconds, "kilobytes": kilobytes, "poll": poll.status_code, "queries": asked, "path": path}


def cycles(airflow_url, dag, changed):
    """Cycles as a worker runs them, each after some runs have finished. The survey's are counted apart."""
    from django.db import connection
    from django.utils import timezone

    from backfills.models import Backfill, Deployment
    from scheduler.loops import mirror
    from tests.benchmarks.generated_airflow import GeneratedAirflow

    airflow, rows = GeneratedAirflow(airflow_url), {"read": 0, "written": 0}

    @event.listens_for(Engine, "after_cursor_execute")
    def count_read(connection, cursor, statement, *rest):
        rows["read"] += 0 if "pg_attribute" in statement else max(cursor.rowcount, 0)

    def count_written(execute, sql, values, many, context):
        result = execute(sql, values, many, context)
        if sql.startswith(("INSERT", "UPDATE", "DELETE")):
            rows["written"] += max(context["cursor"].rowcount, 0)
        return result

    def cycle(is_survey):
        airflow.finish(dag, int(changed))
        deployment = Deployment.objects.get()
        cursor = deployment.cursor | {"surveyed_at": 0 if is_survey else time.time()}
        Deployment.objects.update(due_at=timezone.now(), cursor=cursor)
        # Nothing rests, and no backfill's turn to be swept has come.
        Backfill.objects.update(sum_not_before=None, read_at=timezone.now())
        queued, visited = Backfill.objects.get(dag__name=dag).remaining, airflow.rows_scanned()
        rows.update(read=0, written=0)
        with connection.execute_wrapper(count_written):
            seconds = timed(lambda: mirror.step(deployment.pk))
        assert Backfill.objects.get(dag__name=dag).remaining == queued - int(changed)
        scanned, fetched = (after - before for after, before in zip(airflow.rows_scanned(), visited, strict=True))
        return {"seconds": seconds, **rows, "scanned": scanned, "fetched": fetched}

    cycle(is_survey=True)
    kinds = {"plain": [cycle(False) for _ in range(9)], "survey": [cycle(True) for _ in range(3)]}
    return {
        kind: {name: (max if name == "scanned" else statistics.median)(each[name] for each in all_) for name in all_[0]}
        for kind, all_ in kinds.items()
    }


if __name__ == "__main__":
    start_django()
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
