"""Large Airflow databases. Airflow itself makes the schema; the rows imitate those that it writes."""

import json
import uuid

import psycopg

from dashboard.demo.local_airflow import LocalAirflow
from dashboard.runtime.supervisor import Supervisor
from tests.support.waiting import wait_for

DEFINITION = {
    "dag": {
        "timetable": {
            "__type": "airflow.timetables.trigger.CronTriggerTimetable",
            "__var": {"expression": "0 * * * *", "timezone": "UTC", "interval": 0},
        }
    }
}
DAG = """
INSERT INTO dag_bundle (name) VALUES ('dags') ON CONFLICT DO NOTHING;
INSERT INTO dag (dag_id, bundle_name, is_paused, is_stale, max_active_runs, max_active_tasks, timetable_summary,
    timetable_type, has_task_concurrency_limits, max_consecutive_failed_dag_runs, partition_mapper_info)
VALUES (%(dag)s, 'dags', false, false, 16, 16, '0 * * * *', 'CronTriggerTimetable', false, 0, '[]');
INSERT INTO dag_version (id, dag_id, version_number, created_at, last_updated)
VALUES (md5(%(dag)s)::uuid, %(dag)s, 1, '2020-01-01Z', '2020-01-01Z');
INSERT INTO serialized_dag (id, dag_id, dag_version_id, dag_hash, data, created_at, last_updated)
VALUES (gen_random_uuid(), %(dag)s, md5(%(dag)s)::uuid, '', %(definition)s, '2020-01-01Z', '2020-01-01Z');
"""
BACKFILL = """
INSERT INTO backfill (dag_id, from_date, to_date, dag_run_conf, is_paused, reprocess_behavior, max_active_runs,
    created_at, updated_at, completed_at)
VALUES (%(dag)s, '2000-01-01 01:00Z', timestamptz '2000-01-01Z' + %(runs)s * interval '1 hour', '{}', false, 'none', 16,
    now() - (%(done)s + 60) * interval '1 second', now(), CASE WHEN %(done)s = %(runs)s THEN now() END)
RETURNING id
"""
# A run a second, each of two tasks. One run in 100 fails, and one in 50 needs a second try.
RUNS = """
INSERT INTO dag_run (dag_id, run_id, run_type, backfill_id, state, conf, clear_number, logical_date, run_after,
    queued_at, start_date, end_date, last_scheduling_decision)
SELECT %(dag)s, %(type)s || '__' || to_char(date AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS+00:00'), %(type)s,
    %(backfill)s, CASE WHEN n > %(done)s THEN 'queued' WHEN mod(n, 100) = 0 THEN 'failed' ELSE 'success' END, '{}', 0,
    date, date, now() - (%(done)s + 59) * interval '1 second', start, start + interval '9 seconds', start
FROM generate_series(1, %(runs)s) n, LATERAL (SELECT timestamptz '2000-01-01Z' + n * interval '1 hour' AS date,
    CASE WHEN n <= %(done)s THEN now() - (%(done)s - n + 10) * interval '1 second' END AS start) times;
INSERT INTO backfill_dag_run (backfill_id, dag_run_id, sort_ordinal, logical_date)
SELECT backfill_id, id, row_number() OVER (ORDER BY id), logical_date
FROM dag_run WHERE dag_id = %(dag)s AND backfill_id IS NOT NULL;
INSERT INTO task_instance (id, dag_id, run_id, task_id, map_index, try_number, state, start_date, end_date, pool,
    pool_slots, dag_version_id)
SELECT lpad(to_hex(id * 2 + (task = 'load')::int), 32, '0')::uuid, dag_id, run_id, task, -1,
    CASE WHEN state = 'queued' THEN 0 WHEN task = 'extract' AND mod(id, 50) = 7 THEN 2 ELSE 1 END,
    CASE WHEN state = 'queued' THEN NULL WHEN task = 'load' THEN state ELSE 'success' END,
    start_date, end_date, 'default_pool', 1, md5(dag_id)::uuid
FROM dag_run, unnest(ARRAY['extract', 'load']) task WHERE dag_id = %(dag)s ORDER BY 1;
INSERT INTO task_instance_history (task_instance_id, dag_id, run_id, task_id, map_index, try_number, state,
    start_date, end_date, pool, pool_slots)
SELECT gen_random_uuid(), dag_id, run_id, task_id, -1, 1, 'failed', start_date, start_date, pool, 1
FROM task_instance WHERE dag_id = %(dag)s AND try_number = 2;
INSERT INTO log (dttm, event, dag_id, run_id, task_id, map_index, try_number)
SELECT end_date, state, dag_id, run_id, task_id, -1, try_number
FROM task_instance WHERE dag_id = %(dag)s AND state IS NOT NULL;
"""
MORE_TASKS = """
INSERT INTO task_instance (id, dag_id, run_id, task_id, map_index, try_number, state, start_date, end_date, pool,
    pool_slots, dag_version_id)
SELECT gen_random_uuid(), dag_id, run_id, 'step_' || lpad(n::text, 3, '0'), -1, (state <> 'queued')::int,
    CASE WHEN state = 'queued' THEN NULL WHEN n = 7 AND mod(place, 500) = 3 AND place < 4500 THEN 'failed'
        ELSE 'success' END, start_date, end_date, 'default_pool', 1, md5(dag_id)::uuid
FROM (SELECT *, row_number() OVER (ORDER BY id) AS place FROM dag_run WHERE dag_id = %(dag)s) runs,
    generate_series(1, %(more)s) n
"""
FINISH = """
WITH next AS (SELECT id FROM dag_run WHERE dag_id = %(dag)s AND state = 'queued' ORDER BY run_id LIMIT %(runs)s),
ran AS (UPDATE dag_run SET state = 'success', start_date = now(), end_date = now(), last_scheduling_decision = now()
    WHERE id IN (SELECT id FROM next) RETURNING run_id)
UPDATE task_instance SET state = 'success', try_number = 1, start_date = now(), end_date = now()
WHERE dag_id = %(dag)s AND run_id IN (SELECT run_id FROM ran)
"""


def empty_airflow(postgres, home):
    url = postgres.new_database()
    with Supervisor() as supervisor:
        airflow = LocalAirflow(supervisor, home, home / "dags", database_url=url.replace("ql:", "ql+psycopg2:"))
        if not airflow.is_installed:
            airflow.install()
        airflow.migrate()
    return GeneratedAirflow(url)


class GeneratedAirflow:
    def __init__(self, url):
        self.url = url

    def copy(self):
        server, template = self.url.rsplit("/", 1)
        name = f"generated_{uuid.uuid4().hex}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY FILE_COPY")
        return GeneratedAirflow(f"{server}/{name}")

    def drop(self):
        server, name = self.url.rsplit("/", 1)
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"DROP DATABASE {name} (FORCE)")

    def sql(self, statement, **values):
        with psycopg.connect(self.url, autocommit=True, cursor_factory=psycopg.ClientCursor) as connection:
            connection.execute("SET session_replication_role = replica")  # Skips the checks of foreign keys.
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    def add(self, dag, runs, *, done=None, as_backfill=True):
        """An hourly DAG with that many runs, of which `done` have finished and the rest are queued."""
        size = {"dag": dag, "runs": runs, "done": runs if done is None else done}
        self.sql(DAG, dag=dag, definition=json.dumps(DEFINITION))
        backfill = self.sql(BACKFILL, **size)[0][0] if as_backfill else None
        self.sql(RUNS, **size, backfill=backfill, type="backfill" if as_backfill else "scheduled")
        return self

    def add_tasks(self, dag, tasks):
        """Gives each of a DAG's runs this many tasks in all. One of them fails in 9 green runs."""
        self.sql(MORE_TASKS, dag=dag, more=tasks - 2)
        return self

    def settle(self):
        """As autovacuum would have left it."""
        self.sql("VACUUM ANALYZE")
        return self

    def finish(self, dag, runs):
        self.sql(FINISH, dag=dag, runs=runs)

    def rows_scanned(self):
        """How many rows of dag_run, task_instance and log the server has read: in full scans, and through indexes."""
        # A server process reports its scans as it ends.
        others = (
            "SELECT 1 FROM pg_stat_activity WHERE application_name = 'backfillwatch' AND datname = current_database()"
        )
        wait_for("the mirror's connection to end", lambda: not self.sql(others))
        tables = "pg_stat_user_tables WHERE relname IN ('dag_run', 'task_instance', 'log')"
        query = f"SELECT sum(seq_tup_read), sum(idx_tup_fetch) FROM {tables}"
        return tuple(map(int, self.sql(query)[0]))
