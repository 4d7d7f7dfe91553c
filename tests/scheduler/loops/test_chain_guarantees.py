"""The guarantees of docs/chains.md, on random pipelines, with tasks that fail and a worker that dies."""

import random
from collections import Counter
from datetime import timedelta

import httpx
import pytest

from backfills.linking import chains
from backfills.models import Chain
from backfills.models.action import ActionKind
from backfills.models.action_json import RerunOptions
from scheduler.loops.act import once
from tests.support.fake_airflow import DAY, Crash
from tests.support.fake_pipeline import HOUR

HALF = 12 * HOUR


def random_pipeline(chance):
    def build(airflow):
        airflow.add("staging", chance.choice([HALF, DAY]), until=7)
        for name in ("a", "b", "c", "d")[: chance.randint(2, 4)]:
            inputs = chance.sample(list(airflow.dags.values()), min(chance.randint(1, 2), len(airflow.dags)))
            every = chance.choice([HALF, DAY]) if all(each.every == HALF for each in inputs) else DAY
            reads = {
                each.name: [n * each.every for n in chance.sample([-1, 0, 1], chance.randint(1, 2))] for each in inputs
            }
            airflow.add(name, every, until=7, reads=reads)

    return build


def built_from(airflow, places):
    """Worked out from what each run really reads. The DAGs were added upstream first."""
    found = set(places)
    for dag in airflow.dags.values():
        found |= {(dag.name, date) for date in dag.data if found.intersection(dag.inputs(date))}
    return found


@pytest.mark.parametrize("seed", range(8))
def test_each_needed_task_runs_once_after_its_inputs_and_nothing_else_runs(pipeline, monkeypatch, seed):
    monkeypatch.setattr(once, "CLEAR_SETTLES_IN", timedelta())
    chance = random.Random(seed)
    rig = pipeline(random_pipeline(chance), by_api=seed % 4 == 3)
    airflow = rig.airflow
    read = {date for each in airflow.dags["a"].data for _, date in airflow.dags["a"].inputs(each)}
    dates = chance.sample(sorted(read), chance.randint(1, 2))
    airflow.fix("staging", *dates)
    needed = built_from(airflow, [("staging", date) for date in dates])
    # A date that never ran gets a run if its input is rebuilt. Here, that would only wait for another input.
    for dag in airflow.dags.values():
        dag.dag |= {"start_date": min(dag.data), "end_date": max(dag.data)}
    broken = chance.sample(sorted(needed), chance.randint(0, 2))
    airflow.breaking = {(*place, "build") for place in broken}
    listed = ",".join(date.isoformat() for date in dates)
    chain = rig.chain(dates=listed, max_active_runs=str(chance.randint(1, 3)))

    def run_until_it_rests(faults):
        for _ in range(100):
            if faults and not airflow.faults and chance.random() < 0.5:
                fault = chance.choice([Crash(), httpx.ReadTimeout("slow"), 500])
                call = chance.choice(["POST .*(clear|clearTaskInstances)$", "GET /dags/\\w+/dagRuns/"])
                airflow.fail(call, **{chance.choice(["before", "after"]): fault})
                faults -= 1
            rig.work()
            for dag in chance.sample(list(airflow.dags.values()), len(airflow.dags)):
                dag.schedule()
            if (status := Chain.objects.get().status) in ("success", "failed", "stopped"):
                return status
        raise AssertionError(f"It never came to rest: {[each.wait for each in Chain.objects.get().members]}")

    status = run_until_it_rests(faults=4)
    assert not built_from(airflow, broken).intersection(airflow.built())
    assert status != "success" or not broken
    airflow.breaking, airflow.faults = set(), []
    while status != "success":
        chains.control(chain, ActionKind.RETRY, user="admin", options=RerunOptions(start_from="failed_tasks"))
        rig.work()
        status = run_until_it_rests(faults=0)

    def tasks_of(name, date):
        sensors = {f"wait_{each[0]}" for each in airflow.dags[name].inputs(date) if each in needed}
        return [*(sensors or ["prepare"]), "build", "publish", "tidy"]

    assert Counter(airflow.executed) == Counter((*place, task_id) for place in needed for task_id in tasks_of(*place))
    for name, date in needed:
        published = [
            airflow.executed.index((*each, "publish")) for each in airflow.dags[name].inputs(date) if each in needed
        ]
        assert max(published, default=-1) < airflow.executed.index((name, date, "build"))
    rig.sync()
    assert (airflow.wrong(), rig.stale()) == ({}, {})
