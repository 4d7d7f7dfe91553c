from dataclasses import replace

import pytest

from backfills.pacing.estimate import Cost, EarlierPace, Workload, estimate_of
from backfills.planning.facts import DagFacts, TaskFacts
from backfills.planning.task_graph import TaskShape
from backfills.progress.wait_evidence import Pool

MINUTE = Cost(span=60, held=60, work=59)


def load(*tasks, dates=334, **others):
    tasks = tasks or [TaskFacts("load")]
    dag = DagFacts("orders", (3, 3), tasks=tasks, **others.pop("dag", {}))
    costs = {task.task_id: MINUTE for task in tasks}
    return Workload(**{"dag": dag, "dates": dates, "costs": costs, "run_seconds": [60] * 10} | others)


@pytest.mark.parametrize(
    ("workload", "minutes", "limit"),
    [
        (load(), 334 / 32, "above 33 gains nothing: by default, Airflow runs 32 tasks at once"),
        (
            load(TaskFacts("load", pool="warehouse"), pools={"warehouse": Pool(4, 0)}),
            334 / 4,
            "pool warehouse has 4 slots",
        ),
        (load(TaskFacts("load", pool="w", pool_slots=2), pools={"w": Pool(4, 0)}), 334 / 2, "pool w has 4 slots"),
        (load(most_at_once=15), 334 / 15, "above 15 gains nothing: the DAG's max_active_runs is 16, and one is left"),
        (load(dag={"shapes": [TaskShape("load", most_per_dag=3)]}), 334 / 3, "max_active_tis_per_dag of 3"),
        (load(TaskFacts("load", depends_on_past=True)), 334, "task load has depends_on_past"),
        (
            load(earlier=[EarlierPace("#7", 50, 10)]),
            334 / 6,
            "at a cap of 50, backfill #7 got only about 6 tasks at once",
        ),
        (load(costs={}, run_seconds=[0.1] * 10, dates=6000), 10.5, "a scheduler looks at 20 runs in a pass"),
        (load(costs={}, run_seconds=[1] * 10, most_at_once=15), 334 / 60, "ordered dates start one at a time"),
    ],
    ids=lambda value: value[-25:] if isinstance(value, str) else "",
)
def test_the_tightest_limit_sets_the_time_and_is_named(workload, minutes, limit):
    estimate = estimate_of(workload, cap=300)

    assert estimate.likely / 60 == pytest.approx(minutes, rel=0.06) and limit in estimate.limit
    assert estimate.low < estimate.likely < estimate.high


def test_one_that_yields_goes_by_the_runs_that_its_pool_can_serve():
    tasks = TaskFacts("load", pool="warehouse"), TaskFacts("other")
    costs = {"load": Cost(6, 6, 5), "other": MINUTE}
    estimate = estimate_of(load(*tasks, costs=costs, dates=30, pools={"warehouse": Pool(3, 0)}, yields=True), cap=10)

    assert estimate.likely == 10 * 61 and "above 3 gains nothing: to yield" in estimate.limit


def test_a_low_cap_is_the_limit_and_the_plan_says_what_others_would_give():
    estimate = estimate_of(load(dates=120, pools={"default_pool": Pool(6, 0)}), cap=2)

    assert estimate.likely == 60 * 61
    assert estimate.details == (
        "2 task-hours. A cap above 7 gains nothing: pool default_pool has 6 slots. "
        "At a cap of 1: about 2 h 2 min, 4: about 30 min, 7: about 20 min."
    )


def test_tasks_side_by_side_take_the_time_of_one_unless_the_dag_limits_them():
    wide = load(*(TaskFacts(name) for name in "abcd"), dates=1)

    assert estimate_of(wide, 1).likely == 61
    assert estimate_of(replace(wide, dag=replace(wide.dag, max_active_tasks=2)), 1).likely == 121


def test_an_earlier_backfill_that_was_faster_lifts_the_default_on_tasks_at_once():
    assert estimate_of(load(earlier=[EarlierPace("#7", 100, 0.7)]), cap=100).likely == 4 * 61


def test_with_no_past_run_there_is_none():
    assert estimate_of(load(costs={}, run_seconds=[]), cap=3) is None
