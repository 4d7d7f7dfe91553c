"""By the API alone a backfill has the ordinals that Airflow gave it, or says that it cannot know."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import time_machine

from backfills.models import DagRun, Finding
from backfills.progress.blind_spots import blind_spots
from scheduler.loops import mirror
from tests.support.fake_airflow import day
from tests.support.watching_by_api import ByApi, ScriptedAirflow

SEOUL, NEW_YORK, LONDON = map(ZoneInfo, ("Asia/Seoul", "America/New_York", "Europe/London"))


@pytest.fixture
def rig(db, monkeypatch):
    return ByApi(monkeypatch, ScriptedAirflow())


def backfilled(rig, first, last, dates, **options):
    made = rig.airflow.add_backfill(first, last, **options)
    for date in dates:
        rig.airflow.add_run_of(made, date)
    rig.run_all()
    return made


def days(*numbers, zone=UTC, month=3, hour=0, minute=0):
    return [datetime(2025, month, number, hour, minute, tzinfo=zone).astimezone(UTC) for number in numbers]


class TestOffTheBeat:
    @pytest.mark.parametrize(
        ("schedule", "zone"), [("1 day, 0:00:00", UTC), ("0 0 * * *", UTC), ("0 0 * * *", NEW_YORK)]
    )
    def test_runs_between_its_dates_are_none_of_its_ordinals(self, rig, schedule, zone):
        rig.airflow.dag["timetable_summary"] = schedule
        first, skipped, last = days(1, 2, 3, zone=zone)
        for date in (*days(1, 2, 3, zone=zone, hour=4, minute=10), skipped):
            rig.airflow.add_run(date)
        made = backfilled(rig, first, last + timedelta(hours=23), [first, last])

        rig.sync()

        expected = [(first, "success"), (skipped, "skipped"), (last, "success")]
        assert rig.places(made, "logical_date", "outcome") == expected

    def test_two_backfills_on_different_beats_share_no_date(self, rig):
        rig.airflow.dag["timetable_summary"] = "1 day, 0:00:00"
        beats = [days(1, 2, 3), days(1, 2, 3, minute=2)]
        made = [backfilled(rig, dates[0], *days(3, hour=23), dates) for dates in beats]

        rig.sync()

        for backfill, dates in zip(made, beats, strict=True):
            assert rig.places(backfill, "logical_date", "outcome") == [(date, "success") for date in dates]

    def test_a_weekly_schedule_has_no_ordinals_for_the_days_that_it_once_ran(self, rig):
        rig.airflow.dag["timetable_summary"] = "0 0 * * 1"
        for date in days(4, 5, 10, 11):
            rig.airflow.add_run(date)
        made = backfilled(rig, *days(3, 17), days(3, 17))

        rig.sync()

        assert rig.places(made, "logical_date") == days(3, 10, 17)

    @pytest.mark.parametrize(("zone", "hour", "change"), [(LONDON, 0, 30), (NEW_YORK, 2, 9)])
    def test_a_date_skipped_at_a_clock_change_keeps_its_ordinal(self, rig, zone, hour, change):
        rig.airflow.dag["timetable_summary"] = f"30 {hour} * * *"
        dates = days(change - 2, change - 1, change, change + 1, zone=zone, hour=hour, minute=30)
        for date in dates[2:]:
            rig.airflow.add_run(date)
        made = backfilled(rig, dates[0], dates[-1], dates[:2])

        rig.sync()

        assert rig.places(made, "outcome") == ["success", "success", "skipped", "skipped"]

    def test_of_an_unknown_schedule_a_run_that_it_did_not_re_run_is_not_its_own(self, rig):
        rig.airflow.dag["timetable_summary"] = "Working days"
        rig.airflow.add_run(*days(3, hour=4))
        made = backfilled(rig, *days(3, 4), days(3, 4), reprocess="completed")

        rig.sync()

        assert rig.places(made, "logical_date") == days(3, 4)

    def test_a_period_that_had_not_ended_is_not_a_deleted_run(self, rig):
        with time_machine.travel(day(3) + timedelta(hours=12)):
            made = rig.airflow.add_backfill(day(1), day(3))
            for number in (1, 2):
                rig.airflow.add_run_of(made, day(number), run_after=day(number + 1))
            rig.run_all()
        rig.sync()

        assert rig.places(made, "outcome") == ["success"] * 2 and rig.mirrored(made).status == "success"


class TestDeletedDag:
    @pytest.mark.parametrize("is_log_forbidden", [False, True])
    def test_the_same_range_backfilled_again_is_a_new_backfill(self, rig, is_log_forbidden):
        rig.airflow.refused = {"eventLogs": 403} if is_log_forbidden else {}
        first = rig.create()
        rig.run_all()
        rig.sync()
        rig.airflow.delete_dag()
        rig.airflow.is_deleted = False
        second = rig.create()
        rig.run_all()

        rig.step()

        assert [rig.mirrored(each).status for each in (first, second)] == ["removed", "success"]
        assert rig.places(first, "outcome") == rig.places(second, "outcome") == ["success"] * 3
        assert not set(rig.places(first, "dag_run")) & set(rig.places(second, "dag_run"))
        assert not Finding.objects.exists()

    def test_a_logged_deletion_is_noticed_at_once(self, rig):
        made = rig.create()
        rig.run_all()
        rig.sync()
        rig.airflow.record("delete_dag", rig.airflow.run_on(day(1)), run_id=None)
        rig.airflow.delete_dag()

        rig.step()

        assert rig.mirrored(made).status == "removed"


class TestPurge:
    KEPT = [("deleted", "success"), ("deleted", "success"), ("success", "")]

    @pytest.fixture
    def purged(self, rig):
        rig.airflow.add_run(day(9), "failed")
        made = rig.create()
        rig.run_all()
        rig.sync()
        rig.sweep()
        rig.airflow.purge()
        return made

    @pytest.mark.parametrize("notice", [ByApi.sweep, lambda rig: mirror.sync(rig.deployment, full=True)])
    def test_what_we_saw_stays_known(self, rig, purged, notice):
        notice(rig)

        assert rig.places(purged, "outcome", "kept_outcome") == self.KEPT
        assert rig.mirrored(purged).status == "success" and not Finding.objects.exists()
        gone = DagRun.objects.exclude(removed_at=None).values_list("logical_date", "state")
        assert sorted(gone) == [(day(1), "success"), (day(2), "success"), (day(9), "failed")]

    def test_a_run_beyond_the_latest_hundred_is_not_taken_for_purged(self, rig):
        oldest = rig.airflow.add_run(day(1))
        rig.sync()
        rig.sweep()
        for number in range(2, 110):
            rig.airflow.add_run(day(number))
        rig.sweep()
        rig.airflow.clear(oldest)

        rig.sweep()

        assert not DagRun.objects.exclude(removed_at=None).exists()
        assert DagRun.objects.get(run_id=oldest.run_id).state == "queued"

    @pytest.mark.parametrize("was_noticed", [True, False])
    def test_dates_backfilled_again_are_new_runs(self, rig, purged, was_noticed):
        if was_noticed:
            rig.sweep()
        again = rig.create()
        rig.run_all()

        rig.step()
        mirror.sync(rig.deployment, full=True)

        assert rig.places(again, "outcome") == ["success", "success", "skipped"]
        assert rig.places(purged, "outcome", "kept_outcome") == self.KEPT

    def test_a_skipped_run_that_is_cleared_unlogged_stays_with_its_backfill(self, rig):
        first = rig.create()
        rig.run_all()
        rig.sync()
        second = rig.create(last=4)
        rig.sync()
        rig.airflow.clear(rig.airflow.run_on(day(1)))

        mirror.sync(rig.deployment, full=True)

        assert rig.places(first, "outcome") == ["queued", "success", "success"]
        assert rig.places(second, "outcome") == ["skipped"] * 3 + ["queued"]

    @pytest.mark.parametrize("is_purge_logged", [True, False])
    def test_one_purged_before_we_looked_is_no_orphan(self, rig, is_purge_logged):
        made = rig.create()
        rig.run_all()
        last = rig.airflow.add_run(day(9))
        rig.airflow.purge()
        if is_purge_logged:
            rig.airflow.record("cli_cleanup_tables", last, run_id=None)

        rig.sync()

        assert rig.places(made, "outcome") == ["deleted"] * 3 * is_purge_logged
        assert Finding.objects.filter(kind="orphan_backfill").exists() != is_purge_logged


class TestPartitions:
    @pytest.fixture(autouse=True)
    def hourly(self, rig):
        rig.airflow.dag |= {"timetable_summary": "0 * * * *", "timetable_partitioned": True}

    def partition(self, hour, zone, key_format="%Y-%m-%dT%H:%M:%S"):
        wall = datetime(2025, 3, 2, tzinfo=zone) + timedelta(hours=hour)
        return {"date": wall.astimezone(UTC), "partition_key": wall.strftime(key_format)}

    def backfill(self, rig, span, hours, zone, *, sent_in=UTC, key_format="%Y-%m-%dT%H:%M:%S", **options):
        made = rig.airflow.add_backfill(*(datetime(2025, 3, 2, hour, tzinfo=sent_in) for hour in span), **options)
        for hour in hours:
            rig.airflow.add_run_of(made, **self.partition(hour, zone, key_format))
        rig.run_all()
        return made

    def hours(self, rig, made):
        return [(int(key[11:13]), outcome) for key, outcome in rig.places(made, "partition_key", "outcome")]

    @pytest.mark.parametrize("key_format", ["%Y-%m-%dT%H:%M:%S", "%Y/%m/%d/%H"])
    @pytest.mark.parametrize(("zone", "sent_in"), [(SEOUL, UTC), (SEOUL, SEOUL), (NEW_YORK, UTC), (SEOUL, NEW_YORK)])
    def test_its_runs_are_found_whatever_offset_the_bounds_had(self, rig, zone, sent_in, key_format):
        made = self.backfill(rig, (8, 10), (8, 9, 10), zone, sent_in=sent_in, key_format=key_format)

        rig.sync()

        assert self.hours(rig, made) == [(8, "success"), (9, "success"), (10, "success")]
        assert not Finding.objects.exists()

    @pytest.mark.parametrize(("sent_in", "is_logged"), [(UTC, False), (SEOUL, False), (NEW_YORK, True)])
    def test_only_the_partitions_in_its_window_are_skipped(self, rig, sent_in, is_logged):
        for hour in set(range(24)) - {9}:
            rig.airflow.add_run(**self.partition(hour, SEOUL))
        made = self.backfill(rig, (8, 10), [9], SEOUL, sent_in=sent_in, is_logged=is_logged)

        rig.sync()

        assert self.hours(rig, made) == [(8, "skipped"), (9, "success"), (10, "skipped")]

    def test_backfilled_again_they_are_skipped_or_run_anew_and_never_taken_over(self, rig):
        first = self.backfill(rig, (8, 10), (8, 9, 10), SEOUL)
        skipping = self.backfill(rig, (8, 10), (), SEOUL)
        again = self.backfill(rig, (9, 10), (9, 10), SEOUL, reprocess="completed")

        rig.sync()

        outcomes = [rig.places(each, "outcome") for each in (first, skipping, again)]
        assert outcomes == [["success"] * 3, ["skipped"] * 3, ["success"] * 2]
        del rig.airflow.runs[rig.mirrored(first).runs.get(ordinal=2).dag_run.run_id]
        mirror.sync(rig.deployment, full=True)
        assert rig.places(first, "outcome") == ["success", "deleted", "success"]

    def test_where_nothing_tells_which_it_skipped_it_says_so(self, rig):
        for hour in range(24):
            rig.airflow.add_run(**self.partition(hour, SEOUL))
        made = self.backfill(rig, (8, 10), (), SEOUL)

        rig.sync()

        assert rig.places(made, "outcome") == [] and not Finding.objects.exists()
        assert "orphan_backfill" in blind_spots(rig.mirrored(made))

    def test_one_that_made_nothing_is_still_an_orphan(self, rig):
        self.backfill(rig, (8, 10), (), SEOUL)
        rig.sync()
        assert Finding.objects.get().kind == "orphan_backfill"
