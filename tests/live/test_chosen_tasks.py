"""Re-running only some tasks, and on the code that was meant."""

from datetime import timedelta

import pytest

from backfills import actions, never_rerun
from backfills.models import Action, Backfill
from backfills.models.action import ActionKind
from backfills.models.action_json import RerunOptions
from backfills.planning.facts import Period
from scheduler.airflow.api.tasks import Tasks
from scheduler.loops.act import once
from scheduler.loops.clearing import Clearer, Wish
from tests.support.fake_airflow import day
from tests.support.killing import Killing
from tests.support.real_airflow import IN_GIT, LiveLoops
from tests.support.waiting import wait_for

TWO_DAYS = {"from_date": "2025-01-01", "to_date": "2025-01-02", "max_active_runs": "1"}
FROM_FAILED = RerunOptions(start_from="failed_tasks")


def states(airflow, dag, number):
    (run,) = airflow.client.runs(dag, day(number), day(number))
    tasks = Tasks(airflow.client).task_states([(dag, run.run_id)])[dag, run.run_id]
    return {task.task_id: (task.state, task.try_number) for task in tasks}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_exactly_the_chosen_tasks_run_once_with_the_worker_killed_at_each_step(airflow, loops, tmp_path, monkeypatch):
    """By database and by the API alone, side by side. The first date has a run, and the second has none."""
    monkeypatch.setattr(once, "CLEAR_SETTLES_IN", timedelta(seconds=2))
    watchers = {"chosen_by_database": loops, "chosen_by_api": LiveLoops(airflow, "hosted", by_api=True)}
    killing = Killing(loops, tmp_path)
    for dag in watchers:
        airflow.client.trigger(dag, "ordinary", Period(day(1)), {})
        airflow.unpause(dag)
    wait_for("the ordinary runs", lambda: all(airflow.client.run(dag, "ordinary").end_date for dag in watchers), 180)

    def executed(dag):
        return [each for each in airflow.executed(dag) if "@2025-01" in each]

    def run_through_kills(**typed):
        before = {dag: len(executed(dag)) for dag in watchers}
        launches = [each.request_launch(dag=dag, **TWO_DAYS, **typed).pk for dag, each in watchers.items()]
        backfills = Backfill.objects.filter(actions__in=launches)

        def have_succeeded():
            killing.work()
            assert not list(Action.objects.filter(state="failed").values_list("message"))
            # A kill just before a clear leaves it unknown whether that landed, so a person decides.
            for backfill in backfills.filter(status__in=["stopped", "failed"]):
                if not actions.refusal(backfill, ActionKind.RETRY):
                    watchers[backfill.dag.name].control(backfill, "retry", options=FROM_FAILED)
            return backfills.filter(status="success").count() == 2

        wait_for("both backfills", have_succeeded, 240)
        assert not any(airflow.client.is_dag_paused(dag) for dag in watchers)
        return [executed(dag)[before[dag] :] for dag in watchers]

    def on_both_days(*task_ids):
        return [[f"{task_id}@2025-01-0{number}" for number in (1, 2) for task_id in task_ids]] * 2

    all_but_one = run_through_kills(except_tasks="notify", reprocess="completed")
    assert all_but_one == on_both_days("extract", "transform", "load")
    assert len(killing.steps) == 2 * 2 * len(["pause", "trigger", "mark", "unpause", "clear"])

    # With a kept task between them, they are cleared one after the other.
    assert run_through_kills(tasks="extract load") == on_both_days("extract", "load")
    for dag, watcher in watchers.items():
        done = {"extract": ("success", 3), "transform": ("success", 2), "load": ("success", 3)}
        assert states(airflow, dag, 1) == done | {"notify": ("success", 1)}
        assert states(airflow, dag, 2)["notify"] == ("skipped", 0)
        watcher.sync()
        never_rerun.mark(watcher.deployment.dags.get(name=dag), "notify", "it mails customers", user="admin")
        assert watcher.plan(dag=dag, reprocess="completed", **TWO_DAYS).tasks.spared == {"notify": 1}
        assert not watcher.deployment.findings.unresolved().filter(dag__name=dag).exists()


def test_a_setup_and_its_teardown_come_along_by_database_and_by_api(airflow, loops):
    dag, by_api = "around_a_cluster", LiveLoops(airflow, "hosted", by_api=True)
    airflow.unpause(dag)
    loops.run_to(loops.launch(dag=dag, except_tasks="transform", **TWO_DAYS), "success")
    assert states(airflow, dag, 1)["transform"] == ("skipped", 0)

    for each in (loops, by_api):
        assert each.plan(dag=dag, tasks="extract", **TWO_DAYS).tasks.to_run == ["up", "extract", "down"]


def test_one_index_of_a_mapped_task_brings_its_setup_along(airflow):
    dag, client = "mapped_in_a_cluster", airflow.client
    airflow.wait_for("the DAG", lambda: client.dag(dag))
    run = client.trigger(dag, "paused", Period(day(1)), {})

    clear = Clearer(client, dag).work_out(run, Wish(start=[("part.load", 1)]))

    cleared = client.cleared_by(clear.call)[dag, "paused"]
    assert cleared >= {("part.up", 1), ("part.load", 1), ("part.down", 1)}
    if not client.dag(dag).clears_bring_setups:
        assert {(task_id, index) for task_id in ("part.up", "part.down") for index in range(3)} <= cleared


def test_a_retry_runs_the_commit_that_fixes_it_from_the_failed_task(airflow, loops, admin_client):
    dag = "rates"
    airflow.unpause(dag)
    backfill = loops.run_to(loops.launch(dag=dag, from_date="2025-01-01", to_date="2025-01-01"), "failed")
    broken, page = backfill.runs.get().dag_run.bundle_version, f"/backfills/{backfill.pk}/retry/"
    assert "The DAG has not changed since the failure" in admin_client.get(page).text

    fixed = airflow.commit(IN_GIT.read_text().replace('CODE = "broken"', 'CODE = "fixed"'))
    loops.until("the commit", lambda: loops.deployment.dags.filter(bundle_version=fixed).exists())
    shown = admin_client.get(page).text
    assert broken[:8] in shown and fixed[:8] in shown and "has not changed" not in shown
    admin_client.post(page, {"start_from": "failed_tasks", "run_on_latest": "yes"})
    loops.until("the retry", lambda: backfill.refresh_from_db() or backfill.status == "success")

    assert airflow.executed(dag) == ["extract@broken", "transform@broken", "transform@fixed", "load@fixed"]
    loops.until("its tasks", lambda: backfill.task_columns.filter(bundle_version=fixed).exists())
