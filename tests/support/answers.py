"""Asks a database everything that a reader can ask."""

from datetime import UTC, datetime

from scheduler.airflow.db.address import DatabaseAddress
from scheduler.airflow.db.reader import open_database

LONG_AGO = datetime(1960, 1, 1, tzinfo=UTC)
# What needs an optional grant.
OPTIONAL_ANSWERS = {
    "some_definition_times",
    "definitions",
    "expectations",
    "tasks_of",
    "definition_times",
    "definition",
    "expectation",
    "dag_versions",
    "health",
    "import_error",
}


def rounded(task):
    """Kinds of database subtract times to different precisions."""
    return task._replace(**{name: round(getattr(task, name)) for name in task._fields if name.endswith("seconds")})


def every_answer(url, now):
    """By the name of the method. Lists that have no promised order are sorted."""
    with open_database(DatabaseAddress(url)) as database, database.snapshot() as airflow:
        around, backfills = airflow.wait_evidence(), airflow.backfills()
        ids = [backfill.airflow_id for backfill in backfills]
        ordinals = {number: airflow.ordinals(number) for number in ids}
        runs = {dag.dag_id: set() for dag in airflow.dags()}
        for run in (each.run for found in ordinals.values() for each in found if each.run):
            runs[run.dag_id].add(run.run_id)
        keys = [(dag_id, run_id) for dag_id, run_ids in runs.items() for run_id in run_ids]
        task_ids = {task.task_id for tasks in airflow.task_states(keys).values() for task in tasks}
        events, _ = airflow.events(0, 1000)

        def by_dag(ask):
            return {dag_id: ask(dag_id, sorted(run_ids)) for dag_id, run_ids in runs.items()}

        return {
            "dags": (sorted(airflow.dags()), sorted(airflow.dags(list(runs)))),
            "definition_times": airflow.definition_times(),
            "definition": by_dag(lambda dag, _: airflow.definition(dag)),
            "expectation": [airflow.expectation(backfill) for backfill in backfills],
            "run_seconds": by_dag(lambda dag, _: airflow.run_seconds(dag)),
            "dag_versions": by_dag(airflow.dag_versions),
            "backfills": (backfills, airflow.backfills(ids[:3])),
            "open_or_new_backfill_ids": airflow.open_or_new_backfill_ids(30),
            "ordinals": ordinals,
            "ordinal_pages": [airflow.ordinal_pages(backfills, after=1, size=size) for size in (3, 500)],
            "some_definition_times": airflow.some_definition_times(sorted(runs)[:3], now),
            "definitions": airflow.definitions(runs),
            "expectations": airflow.expectations(backfills),
            "runs_of": sorted(airflow.runs_of(keys)),
            "tasks_of": {key: (sorted(tries), text) for key, (tries, text) in airflow.tasks_of(keys).items()},
            "task_states": {key: sorted(map(rounded, tasks)) for key, tasks in airflow.task_states(keys).items()},
            "successes": airflow.successes(keys, sorted(task_ids)),
            "scheduled_successes": by_dag(lambda dag, _: airflow.scheduled_successes(dag, 2)),
            "busy_tasks": sorted(around.busy_tasks()),
            "ordinary_runs": around.ordinary_runs(),
            "upstream": by_dag(lambda dag, _: sorted(each.run_id for each in around.upstream(dag, LONG_AGO, now).runs)),
            "run_id_after": airflow.run_id_after(3, 5),
            "last_ordinal": [airflow.last_ordinal(number) for number in ids],
            "order_source": [airflow.order_source(number) for number in ids],
            "having_ordinals": airflow.having_ordinals(ids),
            "queue_digests": airflow.queue_digests(),
            "unlisted_queue": [airflow.unlisted_queue(backfill) for backfill in backfills],
            "running_runs": sorted(airflow.running_runs()),
            "runs": by_dag(lambda dag, names: sorted(airflow.runs(dag, names))),
            "dated_runs": by_dag(lambda dag, _: sorted(airflow.dated_runs(dag, LONG_AGO, now))),
            "runs_ended_since": by_dag(lambda dag, _: sorted(airflow.runs_ended_since(dag, LONG_AGO))),
            "runs_queued_since": by_dag(lambda dag, _: sorted(airflow.runs_queued_since(dag, LONG_AGO))),
            "other_runs": sorted(airflow.other_runs(0, 1000, LONG_AGO)),
            "newest_runs": airflow.newest_runs(3),
            "first_run_queued_at": airflow.first_run_queued_at(),
            "last_run_id": airflow.last_run_id(),
            "tries": [
                by_dag(lambda dag, names: sorted(airflow.tries(dag, names))),
                by_dag(lambda dag, names: sorted(airflow.tries(dag, names, every_task=True))),
            ],
            "backfills_of": by_dag(lambda dag, names: [sorted(airflow.backfills_of(dag, name)) for name in names[:2]]),
            "events": (events, airflow.events(0, 3)),
            "last_log_id_before": airflow.last_log_id_before(events[len(events) // 2].at),
            "log_time": airflow.log_time(1),
            "health": around.health(now),
            "import_error": by_dag(lambda dag, _: around.import_error(dag)),
            "examined_at": by_dag(lambda dag, _: around.examined_at(dag)),
            "open_tasks": by_dag(around.open_tasks),
            "predecessor": [
                by_dag(
                    lambda dag, _: around.predecessor(dag, datetime(2026, 1, 1, tzinfo=UTC), ["load"], catchup=True)
                ),
                by_dag(lambda dag, _: around.predecessor(dag, now, ["load"], catchup=False)),
            ],
        }
