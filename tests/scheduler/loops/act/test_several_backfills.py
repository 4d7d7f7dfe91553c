"""Several backfills of one DAG: side by side, or one behind the other."""

from datetime import timedelta

import pytest
from django.utils import timezone

from backfills import actions
from backfills.errors import PlainError
from backfills.models import Action, Backfill, Chain
from scheduler.loops.act import queueing
from tests.support.fake_airflow import day
from tests.support.rig import outcomes

LATER = {"from_date": "2025-01-06", "to_date": "2025-01-10"}
AGAIN = {"reprocess": "completed", "queue": "yes"}


def queued(rig, **typed):
    action = rig.request_launch(**typed)
    rig.work()
    action.refresh_from_db()
    assert (action.state_label, action.backfill) == ("Queued", None)
    return action


def test_ordered_ones_with_no_date_in_common_share_the_dags_limit(fake):
    fake.airflow.dag["max_active_runs"], fake.failing = 4, None
    first, second = fake.launch(mode="ordered", max_active_runs="2"), fake.launch(mode="ordered", **LATER)
    for _ in range(4):
        [fake.airflow.start(run) for run in fake.airflow.in_state("queued")]
        fake.turn()
    running = [outcomes(each).count("running") for each in (first, second)]
    assert sum(running) == len(fake.airflow.runs) == 3 and all(running)

    fake.failing = ()
    for each in (first, second):
        fake.run_to(each, "success")
    assert sorted(fake.airflow.started) == [day(number) for number in range(1, 11)]


def test_with_one_slot_they_take_turns_and_the_one_that_waits_is_not_stalled(fake, time_machine):
    fake.airflow.dag["max_active_runs"], fake.failing = 2, None
    first, second = fake.launch(mode="ordered"), fake.launch(mode="ordered", **LATER)
    time_machine.move_to(timezone.now() + timedelta(minutes=30))
    fake.turn()
    second.refresh_from_db()
    assert second.hold.sentence.startswith(f"It shares the DAG's max_active_runs with backfill {first.number},")
    assert not second.findings.exists()

    fake.failing = ()
    fake.run_to(second, "success")
    assert [date.day for date in fake.airflow.started] == [1, 6, 2, 7, 3, 8, 4, 9, 5, 10]


def test_one_that_uses_every_slot_lets_another_have_its_turn(fake):
    fake.airflow.dag["max_active_runs"], fake.failing = 2, None
    first = fake.launch(mode="ordered", use_all_slots="yes")
    second = fake.launch(mode="ordered", **LATER)

    fake.failing = ()
    fake.until("its turn", lambda: outcomes(second)[0] == "success")
    assert outcomes(first)[-1] == "waiting"


def test_with_depends_on_past_they_do_not(fake):
    fake.airflow.tasks = [{"task_id": "load", "depends_on_past": True}]
    fake.airflow.serialized = {"tasks": fake.airflow.tasks}
    fake.deployment.dags.update(defined_at=None)
    fake.launch(mode="ordered", reprocess="failed")

    assert [each.code for each in fake.blockers(mode="ordered", reprocess="failed", **LATER)] == ["open_backfill"]


@pytest.mark.parametrize("modes", ["ordered ordered", "native native", "ordered native", "native ordered"])
def test_an_overlapping_one_is_offered_the_queue_and_starts_when_the_dag_is_free(fake, modes):
    ahead, mode = modes.split()
    first = fake.launch(mode=ahead, max_active_runs="1", to_date="2025-01-03")
    (blocker,) = fake.blockers(mode=mode, reprocess="completed")
    assert blocker.offer == {"queue": "yes"}

    action = queued(fake, mode=mode, from_date="2025-01-03", to_date="2025-01-04", **AGAIN)
    assert (
        action.plan.counts == {"rerun": 1, "create": 1}
        and action.message == f"Queued behind backfill {first.number} of orders."
    )
    assert fake.finish(action).state == "done", action.message
    fake.run_to(action.backfill, "success")
    assert fake.airflow.started == [day(number) for number in (1, 2, 3, 3, 4)]


def test_the_queue_is_served_in_turn_holds_nothing_up_and_can_be_left(fake):
    fake.launch(mode="ordered", max_active_runs="1", to_date="2025-01-02")
    one, two, three = (queued(fake, mode="ordered", to_date="2025-01-01", **AGAIN) for _ in range(3))
    assert fake.launch(mode="ordered", **LATER).is_active
    actions.answer(two.pk, user="admin", go_on=False)

    assert fake.finish(three).state == "done"
    one.refresh_from_db()
    assert one.backfill.completed_at < three.backfill.created_at and Backfill.objects.count() == 4


@pytest.mark.parametrize("way", ["answer", "its page"])
def test_if_its_plan_has_changed_it_asks(fake, way):
    fake.failing = [day(2)]
    fake.launch(mode="ordered")
    action = fake.finish(queued(fake, mode="ordered", to_date="2025-01-06", reprocess="failed", queue="yes"))
    assert action.state == "asking" and "the plan is no longer the same" in action.message

    if way == "answer":
        actions.answer(action.pk, user="admin", go_on=True)
    else:
        actions.launch(action.plan.replacement, user="admin")
    fake.failing = ()
    assert fake.finish(action).state == "done"
    backfill = fake.run_to(fake.finish(Action.objects.latest("pk")).backfill, "success")
    assert outcomes(backfill) == ["skipped", "success", "skipped", "skipped", "skipped", "success"]


def test_one_that_begins_just_as_its_turn_comes_puts_it_back_in_the_queue(fake, monkeypatch):
    fake.failing = None
    fake.launch(**LATER)
    monkeypatch.setattr(queueing, "find_open_backfill", lambda *_: None)
    monkeypatch.setattr("backfills.admission.refusal", lambda *_, **__: "")

    assert queued(fake, mode="ordered", **AGAIN).message.startswith("Queued again")


def test_a_backfill_whose_runs_have_ended_is_waited_out(fake):
    fake.failing = None
    first = fake.launch()
    for run in fake.airflow.runs.values():
        fake.airflow.start(run)
        fake.airflow.end(run)
    fake.sync()
    action = fake.request_launch(**LATER)
    fake.turn()
    action.refresh_from_db()
    assert action.message == f"Backfill {first.number} of orders has ended. Waiting for Airflow to close it."

    fake.failing = ()
    assert fake.finish(action).state == "done"


def test_a_retry_is_admitted_beside_other_dates_but_not_beside_its_own(fake):
    fake.failing = [day(2)]
    first, fake.failing = fake.run_to(fake.launch(mode="ordered"), "failed"), None
    same = fake.launch(mode="ordered", reprocess="completed")
    fake.launch(mode="ordered", **LATER)
    with pytest.raises(PlainError, match=f"Backfill {same.number} of this DAG is still open"):
        fake.control(first, "retry")

    fake.control(same, "stop")
    fake.run_to(same, "cancelled")
    assert fake.finish(fake.control(first, "retry")).state == "done"


def test_a_chain_is_queued_behind_a_backfill_of_any_of_its_dags(pipeline):
    rig = pipeline()
    first = rig.launch(dag="report", mode="ordered", from_date="2025-01-02", to_date="2025-01-03", max_active_runs="1")
    action = queued(rig, to_date="2025-01-02", with_downstream="yes", queue="yes")
    rig.run_to(first, "success")

    assert rig.finish(action).state == "done", action.message
    rig.run_to(Chain.objects.get(), "success")
    assert [date.day for name, date in rig.airflow.built() if name == "report"] == [2, 3, 2, 3]
