"""A company's Airflow: many DAGs, each with a short history.

Each DAG has 3 versions and 100 hourly runs of 7 tasks, with a log row for each task. A third have a running run. One
in ten has a finished backfill of 30 runs, and one in a hundred a live one, with 10 done, 2 running and 18 queued.
"""

import json

from tests.benchmarks.generated_airflow import DEFINITION

TASK = {"task_type": "EmptyOperator", "_task_module": "empty", "template_fields": [], "doc": "What it is for. " * 12}
# As much of Airflow's format as its API server needs to load the DAG.
SERIALIZED = {
    "__version": 3,
    "dag": {
        **DEFINITION["dag"],
        "dag_id": "DAG_ID",
        "fileloc": "all.py",
        "timezone": "UTC",
        "tasks": [{"__type": "operator", "__var": TASK | {"task_id": f"task_{number}"}} for number in range(7)],
    },
}
DAGS = """
INSERT INTO dag_bundle (name) VALUES ('dags') ON CONFLICT DO NOTHING;
INSERT INTO dag (dag_id, bundle_name, is_paused, is_stale, max_active_runs, max_active_tasks, timetable_summary,
    timetable_type, has_task_concurrency_limits, max_consecutive_failed_dag_runs, partition_mapper_info, fileloc,
    relative_fileloc, has_import_errors, owners)
SELECT 'team_' || mod(n, 40) || '_pipeline_' || to_char(n, 'FM0000'), 'dags', false, false, 16, 16, '0 * * * *',
    'CronTriggerTimetable', false, 0, '[]', 'all.py', 'all.py', false, 'data'
FROM generate_series(1, %(dags)s) n;
INSERT INTO dag_version (id, dag_id, version_number, created_at, last_updated)
SELECT md5(dag_id || v)::uuid, dag_id, v, at, at
FROM dag, generate_series(1, 3) v, LATERAL (SELECT now() - (40 - v) * interval '1 day' AS at) times;
INSERT INTO serialized_dag (id, dag_id, dag_version_id, dag_hash, data, created_at, last_updated)
SELECT gen_random_uuid(), dag_id, id, '', replace(%(definition)s, 'DAG_ID', dag_id)::jsonb, created_at, last_updated
FROM dag_version;
INSERT INTO backfill (dag_id, from_date, to_date, dag_run_conf, is_paused, reprocess_behavior, max_active_runs,
    created_at, updated_at, completed_at)
SELECT dag_id, '2020-01-01 01:00Z', '2020-01-02 06:00Z', '{}', false, 'none', 2, now() - interval '12 minutes', now(),
    CASE WHEN mod(right(dag_id, 4)::int, 10) = 0 THEN now() END
FROM dag WHERE mod(right(dag_id, 4)::int, 10) = 0 OR mod(right(dag_id, 4)::int, 100) = 1 ORDER BY 1;
"""
# The scheduled runs get their ids hour by hour, across all DAGs, as they do in life.
RUNS = """
INSERT INTO dag_run (dag_id, run_id, run_type, backfill_id, state, conf, clear_number, logical_date, run_after,
    queued_at, start_date, end_date, last_scheduling_decision)
SELECT dag_id, type || '__' || to_char(date AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS+00:00'), type, id, state,
    '{}', 0, date, date, queued, start, CASE WHEN state = 'success' THEN start + interval '9 seconds' END, start
FROM (
    SELECT n, dag.dag_id, NULL::int AS id, 'scheduled' AS type, date, date AS queued, date AS start,
        CASE WHEN n = 100 AND mod(right(dag.dag_id, 4)::int, 3) = 0 THEN 'running' ELSE 'success' END AS state
    FROM dag LEFT JOIN backfill USING (dag_id), generate_series(1, 100) n,
        LATERAL (SELECT date_trunc('hour', now()) - (101 - n) * interval '1 hour' AS date) times
    WHERE n > 30 OR backfill.id IS NULL
    UNION ALL
    SELECT 100 + id * 30 + n, dag_id, id, 'backfill', timestamptz '2020-01-01Z' + n * interval '1 hour', created_at,
        CASE WHEN n <= 12 OR completed_at IS NOT NULL THEN created_at + n * interval '10 seconds' END,
        CASE WHEN n <= 10 OR completed_at IS NOT NULL THEN 'success' WHEN n <= 12 THEN 'running' ELSE 'queued' END
    FROM backfill, generate_series(1, 30) n
) runs ORDER BY n, dag_id;
INSERT INTO backfill_dag_run (backfill_id, dag_run_id, sort_ordinal, logical_date)
SELECT backfill_id, id, row_number() OVER (PARTITION BY backfill_id ORDER BY id), logical_date
FROM dag_run WHERE backfill_id IS NOT NULL;
INSERT INTO task_instance (id, dag_id, run_id, task_id, map_index, try_number, max_tries, state, start_date, end_date,
    pool, pool_slots, dag_version_id)
SELECT rpad(lpad(to_hex(id * 8 + t), 16, '0'), 32, '0')::uuid, dag_id, run_id, 'task_' || t, -1,
    (state <> 'queued')::int, 0,
    CASE WHEN state = 'queued' THEN NULL WHEN t = 6 THEN state ELSE 'success' END, start_date, end_date,
    'default_pool', 1, md5(dag_id || 3)::uuid
FROM dag_run, generate_series(0, 6) t;
INSERT INTO log (dttm, event, dag_id, run_id, task_id, map_index, try_number)
SELECT start_date, state, dag_id, run_id, task_id, -1, 1 FROM task_instance WHERE state IS NOT NULL;
INSERT INTO log (dttm, event, dag_id, owner) SELECT created_at, 'create_backfill', dag_id, 'admin' FROM backfill;
INSERT INTO job (job_type, state, latest_heartbeat) VALUES ('SchedulerJob', 'running', now() + interval '1 day');
UPDATE slot_pool SET slots = 5000;
"""
MIDNIGHT = """
INSERT INTO dag_run (dag_id, run_id, run_type, state, conf, clear_number, logical_date, run_after, queued_at)
SELECT dag_id, %(run_id)s, 'scheduled', 'queued', '{}', 0, now(), now(), now() FROM dag
"""
AFTER_A_PURGE = """
SELECT setval(pg_get_serial_sequence('dag_run', 'id'), max(id) + 100000000) FROM dag_run;
INSERT INTO dag_run (dag_id, run_id, run_type, state, conf, clear_number, run_after, queued_at, start_date, end_date)
SELECT min(dag_id), 'after_the_jump', 'manual', 'success', '{}', 0, now(), now(), now(), now() FROM dag
"""
# Tasks of 300 DAGs are lost, and 100 backfills are left closed and paused with a queued run.
STORM = """
CREATE TEMPORARY TABLE struck AS SELECT id, dag_id, run_id FROM dag_run
WHERE run_id ^@ 'scheduled' AND state = 'success' AND dag_id IN (SELECT dag_id FROM dag ORDER BY 1 LIMIT 300)
ORDER BY id DESC LIMIT 5000;
CREATE TEMPORARY TABLE stranded AS SELECT id FROM backfill WHERE completed_at IS NOT NULL ORDER BY id LIMIT 100;
UPDATE dag_run SET state = 'failed' WHERE id IN (SELECT id FROM struck);
UPDATE task_instance SET state = 'failed' WHERE task_id = 'task_6'
    AND (dag_id, run_id) IN (SELECT dag_id, run_id FROM struck);
INSERT INTO log (dttm, event, dag_id, run_id, task_id, map_index, try_number, extra)
SELECT now() - mod(id, 60) * interval '1 second', 'state mismatch', dag_id, run_id, 'task_6', -1, 1,
    'Executor reported that it finished with state failed, but the task instance''s state attribute is running.'
FROM struck;
UPDATE backfill SET is_paused = true WHERE id IN (SELECT id FROM stranded);
UPDATE dag_run SET state = 'queued', queued_at = now(), start_date = NULL, end_date = NULL, clear_number = 1
WHERE backfill_id IN (SELECT id FROM stranded) AND logical_date = '2020-01-02 06:00Z'
"""


def widen(airflow, dags):
    """Fill an empty `GeneratedAirflow`."""
    airflow.sql(DAGS, dags=dags, definition=json.dumps(SERIALIZED))
    airflow.sql(RUNS)
    return airflow.settle()
