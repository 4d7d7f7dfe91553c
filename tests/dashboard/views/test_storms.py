"""Many findings of one kind and time read as one event, on the pages and in mail."""

import html
import re
from datetime import UTC, datetime, timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from backfills.alerts import dispatcher
from backfills.models import Alert, Backfill, Finding, Notifier
from backfills.progress import storms
from tests.support.alerting import find, resolve, running_backfill, subscribe
from tests.support.mirroring import Watched
from tests.support.pages import page, words
from tests.support.widening import Wide

pytestmark = pytest.mark.both_databases

AT = datetime(2026, 5, 13, 9, 22, 30, tzinfo=UTC)


def strikes(number, *, every=1, kind="state_mismatch", severity="critical", start=0, deployment=1):
    times = (AT + timedelta(seconds=start + every * each) for each in range(number))
    return [storms.Strike(n, deployment, n % 3, kind, severity, AT, at) for n, at in enumerate(times)]


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        (strikes(9), []),
        (strikes(10, every=120), [10]),
        (strikes(10, every=121), []),
        (strikes(10) + strikes(12, start=600), [10, 12]),
        (strikes(5) + strikes(5, kind="stalled"), []),
        (strikes(5) + strikes(5, deployment=2), []),
    ],
)
def test_what_makes_a_storm(given, sizes):
    found, alone = storms.sort_out(given)
    assert ([len(storm.strikes) for storm in found], len(alone)) == (sizes, len(given) - sum(sizes))


@pytest.mark.parametrize(
    ("given", "what"),
    [
        (strikes(10), "10 tasks in 3 DAGs lost"),
        (strikes(4) + strikes(6, severity="info"), "10 tasks in 3 DAGs hit by a state mismatch, 4 of them lost,"),
        ([each._replace(occurred_at=None) for each in strikes(10)], "10 tasks in 3 DAGs lost, found"),
        (strikes(10, kind="stranded_runs"), "Stranded runs: 10 backfills of 3 DAGs, last active"),
    ],
)
def test_its_headline_says_only_what_is_known(given, what):
    assert storms.Storm(given).what == what


@pytest.fixture
def struck(db, airflow_db):
    """12 DAGs have each lost a task, and have a stranded backfill."""
    subscribe()
    wide, watched = Wide(airflow_db, 12), Watched(airflow_db)
    watched.sync()
    Notifier.objects.update(caught_up_at=timezone.now())
    wide.strike()
    watched.sync()
    return watched


def address(text, pattern):
    return html.unescape(re.search(rf'"(/findings/{pattern}[^"]*state_mismatch[^"]*)"', text)[1])


def test_pages_group_it_and_the_api_lists_each(struck, client_as, api):
    client = client_as("viewer")
    for path in ("/", "/findings/"):
        text = page(client, path)
        assert re.search(r"12 tasks in 12 DAGs lost at \d\d:\d\d", words(text))
        assert "Stranded runs: 12 backfills of 12 DAGs, found" in words(text)
        assert "A state mismatch failed" not in text and "Acknowledge all" not in text

    assert page(client, address(text, r"\?")).count("A state mismatch failed task load") == 12
    assert len(api.client.get("/api/v1/findings?limit=100").json()["items"]) == 24


def test_it_is_acknowledged_as_it_was_shown_and_that_can_be_undone(struck, admin_client):
    action = address(page(admin_client, "/?q=dag_00"), r"acknowledge/\?")
    late = find(struck.backfill(1), kind="state_mismatch", key="late")
    Finding.objects.filter(pk=late.pk).update(occurred_at=Finding.objects.exclude(occurred_at=None).first().occurred_at)
    waiting = Finding.objects.needing_attention().filter(kind="state_mismatch")

    for _ in range(2):
        admin_client.post(action)

    assert sorted(waiting.values_list("dag__name", flat=True)) == ["dag_000", "dag_010", "dag_011"]
    assert "You acknowledged 10 findings" in words(page(admin_client, "/"))
    admin_client.post("/findings/unacknowledge/")
    assert waiting.count() == 13


@pytest.mark.parametrize("query", ["", "kind=stalled&since=soon&until=9999-12-31T23:59-23:00&newest=9"])
def test_nothing_is_acknowledged_without_naming_a_storm(struck, admin_client, query):
    assert admin_client.post(f"/findings/acknowledge/?{query}").status_code == 400
    assert admin_client.get(f"/findings/?{query}").status_code == 200


def test_each_storm_is_one_mail(struck, post):
    subjects = sorted(post.subjects(minutes=1))

    assert len(subjects) == 2
    assert re.fullmatch(r"\[production\] 12 tasks in 12 DAGs lost at \d\d:\d\d UTC", subjects[0])
    assert subjects[1].startswith("[production] Stranded runs: 12 backfills of 12 DAGs, found")


def test_a_finding_that_came_first_does_not_hold_its_storm_back(post):
    subscribe()
    find(running_backfill("first"))
    assert len(post.subjects(minutes=1)) == 1
    for number in range(9):
        find(running_backfill(f"dag_{number}"))
    assert len(post.subjects(minutes=2)) == 1


def test_the_page_that_a_mail_leads_to_acknowledges_it(struck, admin_client):
    listing = page(admin_client, address(page(admin_client, "/"), r"\?"))
    admin_client.post(address(listing, r"acknowledge/\?"))
    assert set(Finding.objects.needing_attention().values_list("kind", flat=True)) == {"stranded_runs"}


def test_old_faults_that_a_first_read_finds_together_are_no_storm(db, airflow_db, admin_client):
    Wide(airflow_db, 12)
    for number in range(1, 13):
        airflow_db.update("backfill", {"id": number}, is_paused=True, completed_at=AT + timedelta(days=number))
    Watched(airflow_db).sync()

    assert Finding.objects.filter(kind="stranded_runs").count() == 12
    assert "Acknowledge all" not in page(admin_client, "/findings/")


class TestWhatJoinsAStorm:
    @pytest.fixture(autouse=True)
    def told(self, post):
        subscribe()
        for number in range(10):
            find(running_backfill(f"dag_{number}"), kind="stalled", severity="warning")
        assert len(post.subjects(minutes=1)) == 1

    def test_is_gathered(self, post):
        for name in ("late", "later"):
            find(running_backfill(name), kind="stalled", severity="warning")
        find(running_backfill("apart"), "Another matter")

        assert post.subjects(minutes=2) == ["[production] apart #13: Another matter"]
        assert post.subjects(minutes=12) == ["[production] later #12: Stuck (and 1 more)"]

    def test_is_told_at_once_if_it_dwarfs_what_was_told(self, post, monkeypatch):
        monkeypatch.setattr(dispatcher, "STORM_GROWTH", 1)
        for number in range(10):
            find(running_backfill(f"late_{number}"), kind="stalled", severity="warning")
        assert len(post.subjects(minutes=2)) == 1

    def test_recovers_as_one(self, post):
        for backfill in Backfill.objects.all():
            resolve(backfill)
        (subject,) = post.subjects(minutes=2)
        assert subject.startswith("[production] Resolved: Stalled: 10 backfills of 10 DAGs")

    def test_is_told_at_once_if_it_is_worse(self, post):
        find(running_backfill("worse"), kind="stalled", severity="critical")
        assert len(post.subjects(minutes=2)) == 1


def test_many_open_findings_are_gone_through_only_for_a_cause(struck, post, monkeypatch):
    monkeypatch.setattr(dispatcher, "MANY_FINDINGS", 20)
    Alert.objects.update(raised_at=timezone.now() - timedelta(minutes=5))
    assert post.subjects()

    with CaptureQueriesContext(connection) as queries:
        assert post.subjects(seconds=5) == []
    assert not any('FROM "backfills_telling"' in each["sql"].partition(" WHERE ")[0] for each in queries)

    find(running_backfill("new"), "Another matter", kind="stalled")
    assert [bool(post.subjects(seconds=seconds)) for seconds in (10, 40)] == [False, True]
    subscribe("bob@example.com")
    Notifier.objects.update(compared_at=timezone.now() - timedelta(seconds=1))
    Alert.objects.update(raised_at=timezone.now() - timedelta(minutes=5))
    assert [message["To"] for message in post.run()] == ["bob@example.com"]
