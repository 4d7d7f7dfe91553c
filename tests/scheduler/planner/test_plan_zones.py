"""A plan's dates where the DAG's zone or beat matters."""

from datetime import UTC, datetime, timedelta

import pytest

from backfills.planning.definition import Definition
from scheduler.airflow.api.client import CreateBackfill
from scheduler.loops.act.launch import native_order
from tests.support.fake_airflow import DAY, day
from tests.support.remarks import codes, remark
from tests.support.zoned_airflow import by_database_and_by_api, zoned_rig

pytestmark = pytest.mark.usefixtures("db")

NEW_YORK, SEOUL = "America/New_York", "Asia/Seoul"
MIDNIGHT, HOURLY = "0 0 * * *", "0 * * * *"


def days_of(plan):
    return [run.period.ds[5:] for run in plan.runs]


class TestAnotherZone:
    @by_database_and_by_api
    @pytest.mark.parametrize(
        ("typed", "as_read", "meant"),
        [
            ({"mode": "ordered", "dates": "2025-12-01\n2025-12-05"}, ["12-02", "12-06"], ["12-01", "12-05"]),
            *(
                ({"mode": mode, "from_date": "2025-12-01", "to_date": "2025-12-01"}, ["12-02"], ["12-01"])
                for mode in ("native", "ordered", "mark_success")
            ),
        ],
    )
    def test_it_is_warned_of_and_the_dags_is_offered(self, request, by_api, typed, as_read, meant):
        rig = zoned_rig(request, by_api=by_api)
        rig.airflow.expect_a_run_on(day(700))

        plan = rig.plan(zone=NEW_YORK, **typed)

        warning = remark(plan, "other_zone")
        assert (days_of(plan), warning.offer) == (as_read, {"zone": "UTC"})
        assert ("fits UTC" if by_api else "runs in UTC") in warning.text
        settled = rig.plan(**typed | warning.offer)
        assert days_of(settled) == meant and "other_zone" not in codes(settled)

    @by_database_and_by_api
    @pytest.mark.parametrize(
        "typed",
        [
            {"zone": SEOUL},
            {"zone": NEW_YORK, "from_date": "2025-01-01 00:00Z", "to_date": "2025-01-05 00:00Z"},
            {"zone": "Europe/London"},
        ],
    )
    def test_one_that_gives_the_same_dates_is_not(self, request, by_api, typed):
        plan = zoned_rig(request, by_api=by_api).plan(**typed)
        assert (len(plan.runs), plan.warnings) == (5, [])

    def test_the_default_of_utc_is_warned_of_too(self, request):
        plan = zoned_rig(request, zone=SEOUL).plan()
        assert remark(plan, "other_zone").offer == {"zone": SEOUL}

    def test_it_is_told_beside_the_blocker_that_it_causes(self, request):
        plan = zoned_rig(request, zone=SEOUL).plan(mode="ordered", dates="2025-01-02 00:00")
        assert codes(plan) == ["no_ticks", "other_zone"] and remark(plan, "other_zone").offer == {"zone": SEOUL}

    @pytest.mark.parametrize(("zone", "moment"), [(SEOUL, "2025-01-02 15:00"), (NEW_YORK, "2025-03-09 02:30")])
    def test_a_zone_in_which_the_request_is_refused_is_not_offered(self, request, zone, moment):
        plan = zoned_rig(request, zone=zone).plan(from_date=moment, to_date=moment.replace("02:30", "05:00"))
        assert plan.state == "ready" and remark(plan, "other_zone").offer is None

    def test_a_timedelta_schedule_has_the_zone_of_its_start_date(self, request):
        rig = zoned_rig(request, DAY, NEW_YORK)
        rig.airflow.add_run(day(-5) + timedelta(hours=3))

        assert remark(rig.plan(), "other_zone").offer == {"zone": NEW_YORK}
        assert remark(rig.plan(mode="ordered", dates="2025-01-02"), "other_zone").offer == {"zone": NEW_YORK}
        assert str(rig.deployment.dags.get().definition.timetable.zone) == NEW_YORK

    def test_an_older_definition_claims_no_zone_for_a_timedelta(self):
        timetable = {"cron": "", "zone_name": "UTC", "delta_seconds": 60}
        assert Definition.from_json({"timetable": timetable, "from_a_later_release": 1}).zone is None


class TestByTheApiAlone:
    @pytest.mark.parametrize(
        ("cron", "zone", "last", "inferred"),
        [
            (MIDNIGHT, SEOUL, "2025-01-05", "UTC+09:00"),
            (MIDNIGHT, "Asia/Kolkata", "2025-01-05", "UTC+05:30"),
            ("0 6 1 * *", NEW_YORK, "2025-02-05", "UTC-05:00"),
            ("0 9-17 * * 1-5", NEW_YORK, "2025-01-05", "UTC-05:00"),
            (MIDNIGHT, NEW_YORK, "2025-12-31", NEW_YORK),
        ],
    )
    def test_the_zone_is_inferred_from_dry_runs(self, request, cron, zone, last, inferred):
        plan = zoned_rig(request, cron, zone, by_api=True).plan(to_date=last)
        assert (plan.dag_zone, plan.is_zone_inferred) == (inferred, True)

    @pytest.mark.parametrize(
        "schedule",
        [
            {"schedule": HOURLY, "zone": SEOUL},
            {"schedule": "0 */6 * * *", "zone": SEOUL},
            {"schedule": DAY, "zone": SEOUL},
            {"zone": "Pacific/Honolulu"},
            {"window": timedelta(hours=9)},
        ],
    )
    def test_a_zone_that_the_dates_leave_open_is_not_guessed(self, request, schedule):
        rig = zoned_rig(request, by_api=True, **schedule)

        plan = rig.plan()

        assert (plan.dag_zone, plan.warnings) == ("", []) and "not known" in plan.zone_note
        assert codes(rig.plan(zone=NEW_YORK)) == ["unknown_zone"]


@by_database_and_by_api
class TestPartitions:
    MORNING = {"from_date": "2 March 2026 08:00", "to_date": "2 March 2026 10:00"}
    KEYS = [f"2026-03-02T{hour:02}:00:00" for hour in (8, 9, 10)]

    @pytest.mark.parametrize(("zone", "offset"), [(SEOUL, "+09:00"), (NEW_YORK, "-05:00"), ("UTC", "+00:00")])
    def test_the_bounds_are_sent_as_wall_time(self, request, by_api, zone, offset):
        plan = zoned_rig(request, HOURLY, zone, partitioned=True, by_api=by_api).plan(zone=zone, **self.MORNING)

        assert ([run.period.partition_key for run in plan.runs], plan.warnings) == (self.KEYS, [])
        body = native_order(plan).body()
        assert (body["from_date"], body["to_date"]) == (self.KEYS[0] + offset, self.KEYS[-1] + offset)

    def test_times_with_an_offset_are_the_instants_that_they_name(self, request, by_api):
        rig = zoned_rig(request, HOURLY, SEOUL, partitioned=True, by_api=by_api)
        plan = rig.plan(from_date="2026-03-01 23:00Z", to_date="2026-03-02 01:00Z")
        assert [run.period.partition_key for run in plan.runs] == self.KEYS
        assert native_order(plan).body()["from_date"] == "2026-03-02T08:00:00+09:00"

    def test_those_that_exist_are_known(self, request, by_api):
        rig = zoned_rig(request, HOURLY, SEOUL, partitioned=True, by_api=by_api)
        rig.airflow.add_partition(datetime(2026, 3, 1, 23, tzinfo=UTC), "running")
        rig.airflow.add_partition(datetime(2026, 3, 2, tzinfo=UTC), "success")

        plan = rig.plan(zone=SEOUL, **self.MORNING)

        assert [run.label for run in plan.runs] == ["skip (already running)", "skip (already succeeded)", "create"]

    def test_a_bound_that_airflow_would_misread_is_refused(self, request, by_api):
        rig = zoned_rig(request, HOURLY, NEW_YORK, partitioned=True, by_api=by_api)
        plan = rig.plan(zone=NEW_YORK, from_date="2025-11-02", to_date="2025-11-02 01:00-04:00")
        assert codes(plan) == ["partition_bounds"]

    def test_airflow_3_2_takes_instants(self, request, by_api):
        rig = zoned_rig(request, HOURLY, SEOUL, partitioned=True, by_api=by_api)
        rig.airflow.version = "3.2.1"
        plan = rig.plan(zone=SEOUL, **self.MORNING)
        assert [run.period.partition_key for run in plan.runs] == self.KEYS
        assert native_order(plan).body()["from_date"] == "2026-03-01T23:00:00+00:00"


@by_database_and_by_api
class TestOffTheBeat:
    BEAT = timedelta(hours=4, minutes=10)

    @pytest.fixture
    def rig(self, request, by_api):
        rig = zoned_rig(request, DAY, by_api=by_api)
        for number in (1, 2, 3):
            rig.airflow.add_run(day(number) + self.BEAT)
        return rig

    def backfill(self, rig, first, last, reprocess="none"):
        rig.airflow.create_backfill(CreateBackfill("orders", first, last, reprocess, cap=9).body())
        rig.airflow.schedule()
        rig.airflow.schedule()

    def offer(self, rig, **typed):
        return remark(rig.plan(**typed), "misaligned").offer

    def test_dates_alone_miss_it(self, rig):
        assert self.offer(rig, to_date="2025-01-03") == {"from_date": "2025-01-01 04:10 UTC"}

    def test_a_backfill_off_the_beat_does_not_become_the_beat(self, rig):
        self.backfill(rig, day(1), day(9))
        assert self.offer(rig, from_date="2025-01-01 00:02") == {"from_date": "2025-01-01 04:10 UTC"}
        assert self.offer(rig, from_date="2025-01-06", to_date="2025-01-12") == {"from_date": "2025-01-06 04:10 UTC"}

    def test_nor_does_it_once_the_scheduled_runs_were_reprocessed(self, rig):
        self.backfill(rig, day(1), day(3))
        self.backfill(rig, day(1) + self.BEAT, day(3) + self.BEAT, "completed")
        assert self.offer(rig) == {"from_date": "2025-01-01 04:10 UTC"}

    def test_a_range_before_the_first_run(self, rig):
        assert self.offer(rig, from_date="2024-12-01", to_date="2024-12-03") == {"from_date": "2024-12-01 04:10 UTC"}

    def test_a_range_on_the_beat_has_no_warning(self, rig):
        assert codes(rig.plan(from_date="2025-01-01 04:10")) == []
