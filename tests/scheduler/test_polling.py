from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from backfills.models import Deployment, Notifier
from scheduler import leases, polling, tasks
from scheduler.loops import notify
from tests.support.alerting import find, running_backfill

pytestmark = [pytest.mark.django_db, pytest.mark.both_databases]


def test_a_question_is_written_once_and_answered_as_of_each_asking():
    written = []

    def due(now):
        written.append(now)
        return leases.due(Deployment.objects.all(), now)

    pk = Deployment.objects.create(name="production", due_at=timezone.now() + timedelta(hours=1)).pk
    assert polling.ids(due) == []
    Deployment.objects.update(due_at=timezone.now(), leased_until=timezone.now() + timedelta(hours=1))
    assert polling.ids(due) == []
    Deployment.objects.update(leased_until=timezone.now())
    assert polling.ids(due) == [pk] and len(written) == 1


def test_each_loops_stored_question_is_the_one_that_django_would_write(monkeypatch, settings):
    """It would not be if a loop's query came to depend on more than the exact time, such as a time before it."""
    settings.BACKFILLWATCH_HEARTBEAT_URL = "http://127.0.0.1:1/ping"
    running_backfill()
    now, ask, questions = timezone.now(), polling.ids, set()
    monkeypatch.setattr(timezone, "now", lambda: now)
    monkeypatch.setattr(polling, "ids", lambda question: questions.add(question) or ask(question))
    for loop in tasks.TASKS:
        loop.due_ids()

    assert len(questions) >= len(tasks.TASKS)
    for question in questions:
        with CaptureQueriesContext(connection) as queries:
            ask(question)
            list(question(now).values_list("pk"))
        assert queries[0]["sql"] == queries[1]["sql"]


def test_an_idle_tick_asks_each_loop_little(django_assert_max_num_queries):
    running_backfill()
    for loop in tasks.TASKS:
        loop.due_ids()
    with django_assert_max_num_queries(len(tasks.TASKS) + 1):
        for loop in tasks.TASKS:
            loop.due_ids()


@pytest.mark.parametrize(
    ("grace", "has_alert", "rest"), [(30, False, 9.5), (30, True, 1.5), (8, False, 4), (0, False, 1.5)]
)
def test_the_notify_loop_rests_only_within_the_grace_time(settings, monkeypatch, grace, has_alert, rest):
    settings.BACKFILLWATCH_ALERT_GRACE = grace
    backfill = running_backfill()
    if has_alert:
        find(backfill)
    (pk,) = notify.due_ids()
    now = timezone.now()
    monkeypatch.setattr(timezone, "now", lambda: now)
    notify.step(pk)
    assert Notifier.objects.get().due_at == now + timedelta(seconds=rest)
