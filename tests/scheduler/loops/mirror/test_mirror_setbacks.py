"""One backfill that cannot be read holds up no other and no mail, and nothing says that all is well."""

import re
from datetime import timedelta
from types import SimpleNamespace

import pytest
import time_machine
from django.utils import timezone
from django.utils.html import escape

from backfills.errors import PlainError
from backfills.models import Backfill, DagRun, Deployment
from backfills.progress.summary import Summary
from dashboard.cli import check, sync
from scheduler.airflow.db.reader import Snapshot
from scheduler.loops.mirror import full_read, setbacks
from tests.support.airflow_database import backfill_id
from tests.support.alerting import post_office, subscribe
from tests.support.fake_airflow import day
from tests.support.mirroring import Watched
from tests.support.pages import page, words
from tests.support.people import ApiClient, make_user
from tests.support.watching_by_api import ByApi

BROKEN = backfill_id("race_f20")


def break_later_pages(monkeypatch, how=lambda snapshot: 1 / 0):
    """Returns the list of failed reads."""
    monkeypatch.setattr(full_read, "PAGE", 10)
    read, failures = Snapshot._ordinals, []

    def ordinals(self, numbers, after, last):
        if BROKEN in numbers and after:
            failures.append(after)
            how(self)
        return read(self, numbers, after, last)

    monkeypatch.setattr(Snapshot, "_ordinals", ordinals)
    return failures


def steps(watched, until):
    for _ in range(60):
        watched.step()
        assert watched.deployment.error == ""
        if until():
            return
    raise AssertionError("The mirror did not get there.")


@pytest.mark.both_databases
class TestByTheDatabase:
    def test_a_first_read_that_fails_on_a_later_page_holds_up_nothing(self, db, airflow_db, monkeypatch):
        watched = Watched(airflow_db.load("af332_2_open"))
        subscribe()
        break_later_pages(monkeypatch)
        others = Backfill.objects.exclude(airflow_id=BROKEN)

        steps(watched, lambda: watched.deployment.unread_note and not others.filter(status="reading").exists())
        steps(watched, lambda: not watched.deployment.events.filter(review_due=True).exists())

        assert watched.backfill(BROKEN).status == "reading" and not watched.backfill(BROKEN).findings.exists()
        assert watched.deployment.reading_note == ""
        with post_office() as post:
            (subject,) = post.subjects(minutes=5)
        assert "2 queued runs will never start" in subject

    def test_it_rests_keeps_its_findings_and_is_read_once_it_can_be(self, watch, monkeypatch):
        watched = watch("af332_2_open")
        before = watched.findings()
        with monkeypatch.context() as patch:
            failures = break_later_pages(
                patch, lambda snapshot: snapshot._connection.exec_driver_sql("SELECT nonsense")
            )
            Backfill.objects.filter(airflow_id=BROKEN).ask_for_read()
            for _ in range(3):
                watched.step()

        assert failures == [10] and watched.deployment.error == "" and watched.findings() == before
        assert "nonsense" in watched.backfill(BROKEN).read_error
        Backfill.objects.update(due_at=timezone.now())
        steps(watched, lambda: not watched.deployment.unread_note)
        assert (watched.backfill(BROKEN).read_due, watched.backfill(BROKEN).read_error) == (False, "")

    def test_one_that_cannot_be_summed_up_does_not_stop_the_sums_of_others(self, watch, monkeypatch):
        watched = watch("af332_2_open")
        save = Summary.save
        monkeypatch.setattr(
            Summary, "save", lambda self, now: 1 / (self.backfill.airflow_id != BROKEN) and save(self, now)
        )
        Backfill.objects.update(sum_due=True)

        steps(
            watched,
            lambda: (
                not Backfill.objects.filter(sum_due=True).exclude(airflow_id=BROKEN).exists()
                and watched.deployment.unread_note
            ),
        )

        assert "ZeroDivisionError" in watched.backfill(BROKEN).read_error


class TestByTheApi:
    @pytest.fixture
    def rig(self, db, monkeypatch):
        """With a running backfill, and a second DAG."""
        rig = ByApi(monkeypatch)
        rig.airflow.idle_dags = [rig.airflow.dag | {"dag_id": "idle_1"}]
        rig.made = rig.create()
        rig.airflow.start(rig.airflow.run_on(day(1)))
        rig.sync()
        return rig

    @pytest.mark.parametrize("status", [403, 500])
    @pytest.mark.parametrize(
        "path", ["/backfills/1$", "orders/dagRuns", "orders/dagRuns/", "taskInstances/list", "/dags/orders$"]
    )
    def test_a_request_that_keeps_failing_fails_no_cycle_and_is_told(self, rig, path, status):
        rig.airflow.refused[path] = status
        rig.step()
        rig.airflow.requests.clear()

        rig.step()

        assert rig.deployment.error == "" and "orders" in rig.deployment.unread_note
        assert not any(re.search(path, url.partition("?")[0]) for url in rig.airflow.requests)
        rig.airflow.refused.clear()
        with time_machine.travel(timezone.now() + setbacks.AFTER_REFUSAL):
            rig.step()
        assert rig.deployment.unread_note == "" and rig.mirrored(rig.made).read_error == ""

    @pytest.mark.parametrize("path", ["idle_1/dagRuns", "idle_1/details", "/backfills$", "/backfills/2$"])
    def test_another_dag_that_cannot_be_read_does_not_hold_it_up(self, rig, path):
        rig.airflow.refused[path] = 500
        Deployment.objects.update(cursor=rig.deployment.cursor | {"swept_dag": ""})
        rig.run_all()

        rig.sweep()

        assert rig.deployment.error == "" and rig.deployment.unread_note
        assert rig.mirrored(rig.made).status == "success"

    def test_a_listing_of_backfills_that_failed_stays_owed(self, rig):
        rig.airflow.refused["/backfills$"] = 500
        rig.airflow.record("create_backfill", SimpleNamespace(run_id=None), dag_id="idle_1")
        rig.step()
        rig.airflow.log.clear()

        with time_machine.travel(timezone.now() + timedelta(seconds=40)):
            rig.step()
            assert "the backfills of idle_1" in rig.deployment.unread_note
        rig.airflow.refused.clear()
        rig.sync()
        assert rig.deployment.unread_note == ""

    def test_an_outage_that_began_during_its_read_is_not_held_against_it(self, rig):
        rig.airflow.refused["/backfills/1$"] = 503
        rig.step()
        rig.airflow.refused = {".": 503}
        rig.step()
        assert rig.deployment.error and rig.mirrored(rig.made).read_error
        rig.airflow.refused.clear()

        rig.step()
        rig.step()

        assert (rig.deployment.error, rig.deployment.unread_note) == ("", "")

    def test_nothing_is_judged_from_part_of_a_queue(self, rig):
        rig.airflow.end(rig.airflow.run_on(day(1)))
        rig.airflow.start(second := rig.airflow.run_on(day(2)))
        rig.airflow.end(second)
        rig.airflow.start(rig.airflow.run_on(day(3)))
        rig.airflow.refused["orders/dagRuns"] = 500

        rig.step()

        assert rig.deployment.error == "" and not rig.deployment.findings.exists()
        assert DagRun.objects.get(logical_date=day(3)).state == "queued"

    @pytest.mark.parametrize("status", [403, 500])
    def test_nothing_says_that_all_is_well(self, rig, admin_client, capsys, monkeypatch, status):
        assert "Nothing needs attention" in words(page(admin_client, "/"))
        rig.airflow.refused["/backfills/1$"] = status
        rig.step()
        backfill = rig.mirrored(rig.made)

        overview = words(page(admin_client, "/"))
        assert "Nothing needs attention" not in overview and "Cannot read orders #1." in overview
        own = words(page(admin_client, f"/backfills/{backfill.pk}/"))
        assert f"This backfill cannot be read, so it is not checked. {escape(backfill.read_error)}" in own
        assert 'mirror_failing{deployment="production"} 1' in page(ApiClient(make_user("viewer")).client, "/metrics")
        for command in (check, sync):
            monkeypatch.setattr(command, "start_django", lambda: None)
        with pytest.raises(PlainError, match="not all of it is checked"):
            check.run(SimpleNamespace(name="production", database=None, format="text"))
        assert sync.run(SimpleNamespace(name="production", full=False)) == 2
        assert "Cannot read orders #1." in capsys.readouterr().err
