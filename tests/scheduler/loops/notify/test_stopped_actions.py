"""An action of any kind that asks or fails is mailed to its person."""

from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone

from backfills import actions
from backfills.models import Action, Deployment
from backfills.models.action import ActionKind
from scheduler.loops import act
from scheduler.loops.act.job import NeedsAnswer
from tests.support.alerting import SITE, running_backfill, subscribe
from tests.support.people import make_user
from tests.support.smtp import body


@pytest.fixture
def ada(db):
    make_user("viewer", name="ada", email="ada@example.com")


def stopped(backfill, kind, state, **fields):
    of_backfill = {"deployment": backfill.deployment, "dag": backfill.dag, "backfill": backfill}
    finished_at = timezone.now() if state == "failed" else None
    values = {"created_by": "ada", "message": "The cause.", "finished_at": finished_at, **of_backfill, **fields}
    return Action.objects.create(kind=kind, state=state, due_at=None, **values)


def test_a_retry_that_asks_and_then_fails_tells_its_person_and_not_the_launcher(post, fake, ada, monkeypatch):
    def ask(job):
        raise NeedsAnswer("Clear it again?")

    make_user("viewer", name="admin", email="launcher@example.com")
    fake.failing = [datetime(2025, 1, 2, tzinfo=UTC)]
    backfill = fake.run_to(fake.launch(), "failed")
    post.run(minutes=1)
    monkeypatch.setitem(act.loop.HANDLERS, "retry", ask)
    action = fake.finish(actions.control(backfill, ActionKind.RETRY, user="ada"))
    assert post.run() == []

    (question,) = post.run(minutes=2) + post.run(minutes=3)

    assert (question["To"], question["Subject"]) == (
        "ada@example.com",
        f"[production] {backfill}: the retry needs an answer",
    )
    assert "Clear it again?" in body(question) and f"{SITE}/activity/{action.pk}/" in body(question)
    assert "launch" not in body(question)
    actions.answer(action.pk, user="ada", go_on=True)
    Deployment.objects.update(is_watch_only=True)
    fake.finish(action)
    assert post.subjects(minutes=4) + post.subjects(minutes=5) == [f"[production] {backfill}: the retry failed"]


@pytest.mark.parametrize(("state", "news"), [("asking", "needs an answer"), ("failed", "failed")])
def test_every_kind_is_mailed_to_its_person_and_to_subscribers(post, ada, state, news):
    subscribe("team@example.com")
    backfill = running_backfill()
    for kind in ActionKind:
        stopped(backfill, kind, state)

    received = post.run() + post.run(minutes=1)

    for address in ("ada@example.com", "team@example.com"):
        subjects = {message["Subject"] for message in received if message["To"] == address}
        assert len(subjects) == len(ActionKind) and all(subject.endswith(news) for subject in subjects)


def test_a_repair_outside_any_backfill_names_its_dag(post, ada):
    action = stopped(running_backfill(), "repair", "asking", created_by="ada (command line)")
    Action.objects.filter(pk=action.pk).update(backfill=None)
    assert post.subjects() + post.subjects(minutes=1) == ["[production] orders: the repair needs an answer"]


def test_old_failures_are_history_but_an_old_question_is_not(post, ada):
    backfill, long_ago = running_backfill(), timezone.now() - timedelta(days=30)
    post.run()
    stopped(backfill, "retry", "failed", created_at=long_ago, finished_at=long_ago)
    stopped(backfill, "repair", "asking", created_at=long_ago)
    assert post.subjects() + post.subjects(minutes=1) == ["[production] orders #1: the repair needs an answer"]


def test_a_failure_is_not_lost_while_the_loop_is_down_for_days(post, ada):
    backfill = running_backfill()
    post.run()
    stopped(backfill, "cancel", "failed")
    assert post.subjects(days=9) == ["[production] orders #1: cancelling failed"]
