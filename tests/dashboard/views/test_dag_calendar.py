"""What a DAG's page says of dates without a run, and where its links lead."""

import html
import re
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl, urlsplit

import pytest
import time_machine
from django.contrib.auth.models import User

from backfills.models import BackfillRun, DagRun, Deployment
from backfills.planning.definition import Definition
from backfills.planning.facts import ExistingRun, Period
from backfills.planning.request import parse_request
from backfills.planning.steps import pick
from backfills.planning.timetable import Timetable
from backfills.progress import purged
from backfills.storage.retention import Retention
from tests.support.fake_airflow import day
from tests.support.pages import page, words

DAILY = Timetable("0 0 * * *")
NOW = day(10) + timedelta(hours=13, minutes=20)


@pytest.fixture
def dag(fake):
    with time_machine.travel(NOW, tick=False):
        Deployment.objects.update(history_starts_at=None, clock_offset=timedelta())
        yield define(fake.deployment.dags.get(), catchup=True)


def define(dag, timetable=DAILY, next_date=None, **fields):
    dag.stored_definition = Definition("", timetable, start_date=day(1), **fields).to_json()
    dag.next_date, dag.is_paused = next_date, next_date is not None
    dag.save()
    return dag


def add_run(dag, date, state="success", *, is_purged=False, **fields):
    number = DagRun.objects.count() + 1
    times = dict.fromkeys(("run_after", "queued_at", "start_date", "end_date"), date)
    values = {"run_type": "scheduled", "removed_at": NOW if is_purged else None, **times, **fields}
    return dag.runs.create(run_id=f"run {number}", airflow_id=number, state=state, **{"logical_date": date} | values)


def add_runs(dag, *numbers, **fields):
    for number in numbers:
        add_run(dag, day(number), **fields)


def shown(client, dag, **query):
    return page(client, f"/dags/{dag.pk}/", year=2025, **query)


def title(text, number):
    return re.search(rf'title="{day(number):%Y-%m-%d}: ([^"]*)"', text)[1]


def request_of(text, label, now=NOW):
    address = html.unescape(re.search(rf'href="([^"]*)">{label}<', text)[1])
    assert len(address) < 4094
    return parse_request(dict(parse_qsl(urlsplit(address).query)), now)


def created_by(text, label, dag, now=NOW):
    """The dates on which following that link creates a run."""
    request = request_of(text, label, now)
    dates = [each.start for each in dag.definition.timetable.intervals(request.first, request.last, now)]
    if request.dates:
        dates = [period.date for period in pick([Period(date) for date in dates], request.dates)[0]]
    return [date for date in dates if not dag.runs.filter(logical_date=date, removed_at=None).exists()]


class TestPurgedDates:
    def test_a_purged_success_is_no_gap_and_filling_passes_over_it(self, admin_client, dag):
        add_runs(dag, 1, 3, 7, 8, 9, 10)
        add_runs(dag, 4, 5, is_purged=True)

        text = shown(admin_client, dag)

        assert [title(text, number) for number in (2, 4)] == ["gap", "succeeded, since purged"]
        assert created_by(text, "Fill these 2 gaps", dag) == [day(2), day(6)]

    def test_more_gaps_than_an_address_holds_are_filled_a_stretch_at_a_time(self, admin_client, dag):
        define(dag, Timetable("0 * * * *"))
        add_runs(dag, 1)
        add_runs(dag, 2, is_purged=True)

        created = created_by(shown(admin_client, dag), "Fill the first 23 of these 228 gaps", dag)

        assert created == [day(1) + timedelta(hours=hour) for hour in range(1, 24)]

    def test_the_last_result_that_we_saw_counts(self, admin_client, dag):
        add_runs(dag, 1, 2, is_purged=True)
        add_runs(dag, 2, state="failed", is_purged=True)
        add_runs(dag, 3)

        text = shown(admin_client, dag)

        assert [title(text, number) for number in (1, 2)] == ["succeeded, since purged", "gap"]

    def test_an_ordinals_kept_outcome_counts(self, admin_client, fake):
        fake.launch()
        BackfillRun.objects.update(outcome="deleted", kept_outcome="success")
        DagRun.objects.all().delete()
        assert title(shown(admin_client, fake.deployment.dags.get()), 1) == "succeeded, since purged"

    def test_dates_before_the_oldest_run_are_in_doubt_but_easy_to_backfill(self, admin_client, dag):
        add_runs(dag, 4, 6, 7, 8, 9, 10)

        text = shown(admin_client, dag)

        assert "History before 2025-01-04 may have been purged" in words(text)
        assert created_by(text, "Fill this 1 gap", dag) == [day(5)]
        assert created_by(text, "Backfill them anyway", dag) == [day(1), day(2), day(3)]

    def test_an_old_date_that_was_run_lately_does_not_vouch_for_those_after_it(self, admin_client, dag):
        add_runs(dag, 5, 6)
        add_runs(dag, 1, start_date=day(9))
        assert title(shown(admin_client, dag), 3) == "never run, or purged"

    def test_a_dag_that_never_ran_has_plain_gaps(self, admin_client, dag):
        text = shown(admin_client, dag)
        assert "purged" not in words(text) and len(created_by(text, "Fill these 10 gaps", dag)) == 10

    def test_a_purged_success_that_we_pruned_does_not_become_a_gap(self, admin_client, dag):
        add_runs(dag, 1, 2, is_purged=True)
        add_runs(dag, 3, start_date=day(1000))
        for rows in Retention(day(1000)).others():
            if rows.model is DagRun:
                rows.delete()
        assert title(shown(admin_client, dag), 2) == "never run, or purged"


class TestWithCatchUpOff:
    def test_dates_before_its_first_scheduled_run_are_no_gaps(self, admin_client, dag):
        add_runs(define(dag), 5, 7, 8, 9, 10)
        add_runs(dag, 2, run_type="backfill")

        text = shown(admin_client, dag)

        assert [title(text, number) for number in (1, 3, 6)] == ["before it went live", "before it went live", "gap"]
        assert created_by(text, "Fill this 1 gap", dag) == [day(6)]
        assert created_by(text, "Backfill them anyway", dag) == [day(1), day(3), day(4)]

    def test_a_dag_that_has_yet_to_run_has_none(self, admin_client, dag):
        text = words(shown(admin_client, define(dag, next_date=day(10))))
        assert "9 before it went live" in text and "Fill" not in text


class TestRunsWithNoLogicalDate:
    def test_a_partition_shows_its_latest_run(self, admin_client, dag):
        partition = {"logical_date": None, "partition_key": "<p3>"}
        add_run(define(dag, None), day(3), run_type="backfill", queued_at=day(9), **partition)
        add_run(dag, day(3), "failed", **partition)

        text = shown(admin_client, dag, open="2025-01-03")

        assert title(text, 3) == "succeeded (backfill)" and "&lt;p3&gt;" in text

    def test_each_other_run_counts_and_cannot_be_chosen(self, admin_client, dag):
        for state, run_type in (("failed", "asset_triggered"), ("success", "manual")):
            add_run(define(dag, None), day(3), state, run_type=run_type, logical_date=None)

        text = shown(admin_client, dag, open="2025-01-03")

        assert title(text, 3) == "1 failed (asset), 1 succeeded (manual)"
        assert "data-only-opens" in text and 'value="2025-01-03T' not in text


def test_the_hours_of_a_clock_change_are_told_apart_and_can_each_be_backfilled(admin_client, dag):
    define(dag, Timetable("0 * * * *", "Europe/Berlin"))
    with time_machine.travel(now := day(320)):
        admin_client.force_login(User.objects.get())
        text = shown(admin_client, dag, open="2025-10-26")

    values = re.findall(r'value="(2025-10-26T[^"]*)"', text)
    assert len(values) == 25 and "02:00 CEST gap 02:00 CET gap" in words(text)
    request = parse_request(
        {"dag": "orders", "mode": "ordered", "dates": ", ".join(values[2:4]), "zone": "Europe/Berlin"}, now
    )
    assert [span.first for span in request.dates] == [datetime(2025, 10, 26, hour, tzinfo=UTC) for hour in (0, 1)]


class TestWarnings:
    def told(self, dag, *numbers, existing=()):
        request = parse_request({"dag": dag.name, "from_date": "2025-01-01", "to_date": "2025-01-09"}, NOW)
        remarks = purged.warnings(dag, [Period(day(n)) for n in numbers], existing, "from_date", request)
        return {remark.code: remark.text for remark in remarks}

    def test_purged_successes_and_unknown_history(self, dag):
        add_runs(dag, 2, 3, is_purged=True)
        add_runs(dag, 4, state="failed", is_purged=True)
        add_runs(dag, 5)

        assert self.told(dag, 0, 1, 2, 3, 4, 6) == {
            "purged_successes": "2 dates (2025-01-02 00:00 UTC to 2025-01-03 00:00 UTC) succeeded before and were "
            "purged from Airflow: this loads them again.",
            "history_may_be_purged": "History before 2025-01-05 00:00 UTC may have been purged from Airflow, so "
            "1 date (2025-01-01 00:00 UTC) may have run already.",
        }
        assert self.told(dag, 4, 6) == self.told(dag) == {}

    def test_a_purge_that_the_mirror_has_not_noticed(self, dag):
        add_runs(dag, 1, 2)
        assert list(self.told(dag, 1)) == ["purged_successes"]

    def test_a_run_that_only_airflow_has_vouches_for_later_dates(self, dag):
        add_runs(dag, 5)
        older = ExistingRun("old", "success", "scheduled", day(1), "", day(1), day(1), day(1), {})
        assert self.told(dag, 2) and not self.told(dag, 2, existing=[older])


class TestMarkingTheBacklog:
    LINK = "Mark them successful instead"

    @pytest.mark.parametrize(
        ("timetable", "first", "number"),
        [
            (DAILY, day(6), 5),
            (Timetable("0 * * * *"), day(10), 14),
            (Timetable("0 0 * * *", window_seconds=None), day(6), 4),
            (Timetable("0 6 * * *", window_seconds=86400), day(6) + timedelta(hours=6), 4),
            (Timetable("0 22 * * *", "Asia/Tokyo"), day(6) + timedelta(hours=13), 5),
            (Timetable("0 0 * * *", 19800), day(6) - timedelta(hours=5.5), 5),
            (Timetable(delta_seconds=7 * 3600, window_seconds=None), day(9) + timedelta(minutes=30), 5),
        ],
    )
    def test_the_link_covers_what_the_banner_counts(self, admin_client, dag, timetable, first, number):
        define(dag, timetable, first, catchup=True)
        text = shown(admin_client, dag)

        marked = created_by(text, self.LINK, dag)

        assert f"Unpausing creates {number} runs" in words(text)
        assert (marked[0], len(marked)) == (first, number)
        for date in marked:
            add_run(dag, date)
        assert "Unpausing" not in shown(admin_client, dag)

    def test_a_backlog_of_todays_run_alone(self, admin_client, dag):
        define(dag, next_date=day(10), catchup=True)
        assert created_by(shown(admin_client, dag), self.LINK, dag) == [day(10)]

    def test_it_starts_where_catch_up_stands_and_ends_with_the_dag(self, admin_client, dag):
        define(dag, next_date=day(6), catchup=True, end_date=day(8))
        add_runs(dag, 6, run_type="manual")
        request = request_of(shown(admin_client, dag), self.LINK)
        assert (request.first, request.last) == (day(6), day(8))

    def test_a_schedule_that_we_cannot_work_out(self, admin_client, dag):
        define(dag, None, day(10), catchup=True)
        request = request_of(shown(admin_client, dag), self.LINK)
        assert (request.first, request.last) == (day(10), NOW)

        add_runs(dag, 9, run_type="backfill", run_after=day(10))
        assert "Unpausing" not in shown(admin_client, dag)

        dag.runs.all().delete()
        define(dag, None, day(11), catchup=True)
        assert "Unpausing" not in shown(admin_client, dag)


def test_every_link_and_form_carries_a_fixed_offset_zone(admin_client, dag):
    define(dag, Timetable("0 0 * * *", 19800), day(8) - timedelta(hours=5.5), catchup=True)
    text = shown(admin_client, dag)

    links = [dict(parse_qsl(html.unescape(query))) for query in re.findall(r'/backfills/new/\?([^"]*)', text)]
    zones = [*(link["zone"] for link in links), re.search(r'name="zone" value="([^"]*)"', text)[1]]

    assert zones == ["UTC+05:30"] * 5
    request = parse_request({"dag": "orders", "mode": "ordered", "dates": "2025-01-03", "zone": zones[0]}, NOW)
    assert request.first == datetime(2025, 1, 2, 18, 30, tzinfo=UTC)
    assert "from 2025-01-08 (UTC+05:30)" in words(text)
