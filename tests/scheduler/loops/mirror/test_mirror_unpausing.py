"""By the API alone, a backfill stops reading "Paused" within a cycle or two."""

import json
from datetime import timedelta
from types import SimpleNamespace

import pytest

from backfills.models import Dag
from scheduler.loops.mirror import api_changes
from tests.support.fake_airflow import day
from tests.support.watching_by_api import ByApi


@pytest.fixture(params=["backfill", "dag"])
def what(request):
    return request.param


@pytest.fixture
def rig(db, monkeypatch, what):
    rig = ByApi(monkeypatch)
    rig.made = rig.create()
    rig.switch = vars(rig.made) if what == "backfill" else rig.airflow.dag
    rig.switch["is_paused"] = True
    return rig


def settle(rig, log="readable"):
    rig.airflow.refused = {"eventLogs": 403} if log == "forbidden" else {}
    rig.sync()
    rig.step()
    assert rig.mirrored(rig.made).status == "paused"


@pytest.mark.parametrize("log", ["readable", "silent", "forbidden"])
def test_the_next_cycle_shows_it(rig, what, log):
    settle(rig, log)
    rig.switch["is_paused"] = False
    if log == "readable":
        event, request = (
            ("patch_dag", {"is_paused": False}) if what == "dag" else ("unpause_backfill", {"backfill_id": 1})
        )
        rig.airflow.record(event, SimpleNamespace(run_id=None), extra=json.dumps(request))

    rig.step()

    assert rig.mirrored(rig.made).status == "queued"


@pytest.mark.parametrize("what", ["dag"])
def test_unpausing_many_dags_at_once_counts_for_each_although_it_is_logged_first(rig):
    settle(rig)
    crowd(rig)
    request = json.dumps({"dag_id_pattern": "%", "is_paused": False})
    rig.airflow.record("patch_dags", SimpleNamespace(run_id=None), dag_id=None, extra=request)
    rig.step()
    rig.switch["is_paused"] = False

    rig.step()

    backfill = rig.mirrored(rig.made)
    assert (backfill.status, backfill.moved_at) == ("queued", rig.airflow.log[-1]["when"])


def test_it_waits_for_no_whole_read_and_misses_no_run_that_came_and_went(rig):
    settle(rig, "forbidden")
    rig.switch["is_paused"] = False
    for number in (1, 2):
        rig.airflow.start(run := rig.airflow.run_on(day(number)))
        rig.airflow.end(run)
    rig.airflow.start(rig.airflow.run_on(day(3)))

    rig.step(read_took=timedelta(minutes=1))

    assert rig.places(rig.made, "outcome") == ["success", "success", "running"]
    assert rig.mirrored(rig.made).status == "running" and not rig.deployment.findings.exists()


def test_a_run_that_starts_shows_it_out_of_turn(rig):
    settle(rig, "forbidden")
    rig.switch["is_paused"] = False
    rig.airflow.start(rig.airflow.run_on(day(1)))
    crowd(rig)

    rig.step()

    assert rig.mirrored(rig.made).status == "running"


@pytest.mark.parametrize("what", ["backfill"])
def test_our_own_resume_shows_out_of_turn(rig):
    settle(rig, "forbidden")
    rig.control(rig.mirrored(rig.made), "resume")
    rig.work()
    crowd(rig)

    rig.step()

    assert rig.mirrored(rig.made).status == "queued"


def test_many_paused_backfills_take_turns_within_the_idle_budget(rig):
    settle(rig, "forbidden")
    crowd(rig)
    rig.switch["is_paused"] = False
    requests = []

    while rig.mirrored(rig.made).status == "paused" and len(requests) < 6:
        rig.airflow.requests.clear()
        rig.step()
        requests.append(len(rig.airflow.requests))

    # The running runs, the next backfill id, and the two whose turn it is.
    assert requests[:-1] == [2 + api_changes.PAUSED_POLLED_PER_CYCLE] * 5
    assert rig.mirrored(rig.made).status == "queued"


def crowd(rig):
    """Ten more paused backfills, of other DAGs, whose turns come first."""
    for number in range(2, 12):
        made = SimpleNamespace(**vars(rig.made) | {"id": number, "dag_id": f"idle_{number}", "is_paused": True})
        rig.airflow.backfills.append(made)
        backfill = rig.mirrored(rig.made)
        backfill.pk, backfill.airflow_id, backfill.is_paused = None, number, True
        backfill.dag = Dag.objects.create(deployment=rig.deployment, name=made.dag_id, is_stale=False)
        backfill.save()
