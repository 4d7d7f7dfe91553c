"""What people and Airflow do to a backfill while the API alone is watched."""

from datetime import timedelta

import pytest
from django.utils import timezone

from backfills.detectors import missing_runs, stalled
from backfills.models import Backfill, Deployment, Finding
from backfills.progress.blind_spots import blind_spots
from scheduler.airflow.api import layouts, reader
from scheduler.airflow.api.client import CreateBackfill
from scheduler.loops import mirror
from scheduler.loops.mirror import api_changes, api_runs
from scheduler.loops.mirror.polling_policy import BY_API
from tests.support.fake_airflow import FakeAirflow, day
from tests.support.rig import Rig, outcomes


@pytest.fixture
def rig(db, airflow_db, monkeypatch):
    monkeypatch.setattr(reader, "CUT_MARGIN", timedelta())
    rig = Rig(FakeAirflow().install(monkeypatch), airflow_db, by_api=True)
    rig.failing = None
    return rig


def create(rig, last=3, reprocess="none", **options):
    rig.airflow.create_backfill(CreateBackfill("orders", day(1), day(last), reprocess, **options).body())
    rig.sync()
    return Backfill.objects.latest("pk")


def step(rig):
    Deployment.objects.update(due_at=timezone.now())
    mirror.step(rig.deployment.pk)
    return Deployment.objects.get()


def read_again(rig, backfill):
    Backfill.objects.update(read_due=True)
    rig.sync()
    backfill.refresh_from_db()


def places(backfill):
    return [(place.logical_date.day, place.outcome) for place in backfill.runs.order_by("ordinal")]


class TestOutOfReach:
    @pytest.mark.parametrize("listing", [{}, {"GET /backfills$": 403}])
    def test_a_404_that_its_dags_list_does_not_confirm_removes_nothing(self, rig, listing):
        backfill = create(rig)
        rig.airflow.refused = {"/backfills/1$": 404, **listing}

        step(rig)
        read_again(rig, backfill)

        assert backfill.removed_at is None and ("forbids" in backfill.read_error) == bool(listing)

    @pytest.mark.parametrize("has_finished", [True, False])
    def test_the_backfill_of_a_deleted_dag_is_removed(self, rig, has_finished):
        backfill = create(rig)
        if has_finished:
            rig.failing = ()
            rig.until("its closing", lambda: Backfill.objects.get().completed_at)
            Backfill.objects.update(read_due=True)
        rig.airflow.delete_dag()

        rig.sync()

        backfill.refresh_from_db()
        assert (backfill.status, backfill.read_due) == ("removed", False)

    @pytest.mark.parametrize(
        ("path", "status"), [("/backfills/1$", 403), ("orders/dagRuns$", 403), ("orders/dagRuns$", 404)]
    )
    def test_one_that_may_not_be_read_is_kept_and_left_alone_for_a_while(self, rig, path, status):
        backfill = create(rig)
        rig.airflow.control(1, "pause")
        rig.sync()
        rig.airflow.refused[path] = status
        read_again(rig, backfill)
        rig.airflow.requests.clear()

        Backfill.objects.update(read_took=timedelta())
        assert step(rig).error == ""

        assert (backfill.status, backfill.read_due) == ("paused", True)
        assert not any("backfills/1" in url or "orders/dagRuns" in url for url in rig.airflow.requests)
        rig.airflow.refused.clear()
        Backfill.objects.update(due_at=timezone.now())
        rig.sync()
        assert not Backfill.objects.get().read_due


@pytest.mark.parametrize(("verb", "expected"), [("cancel", ["cancelled"] * 2), ("pause", ["queued"] * 2)])
def test_a_run_that_ran_just_before_a_cancel_or_pause_is_not_left_queued(rig, monkeypatch, verb, expected):
    backfill = create(rig)
    monkeypatch.setattr(reader, "CUT_MARGIN", timedelta(seconds=0.7))
    rig.airflow.start(first := rig.airflow.run_on(day(1)))
    rig.airflow.end(first)
    rig.airflow.control(1, verb)

    rig.sync()

    assert not backfill.findings.exists()
    assert outcomes(backfill) == ["success", *expected]


def test_an_ordered_run_first_seen_queued_is_followed_to_its_end(rig):
    for name in ("logical_date", "data_interval_start", "data_interval_end"):
        rig.airflow.dag[f"next_dagrun_{name}"] = day(9)
    backfill = rig.launch(mode="ordered", to_date="2025-01-01")
    rig.until("its run", lambda: backfill.runs.get().dag_run)
    rig.airflow.start(run := rig.airflow.run_on(day(1)))
    rig.airflow.end(run)

    rig.run_to(backfill, "success")

    assert backfill.runs.get().dag_run.state == "success"


def test_a_backfill_that_takes_a_run_soon_after_a_clear_by_hand_is_credited_with_it(rig):
    airflow, rig.failing = rig.airflow, ()
    first = rig.run_to(create(rig, last=2), "success")
    airflow.record("clear_dag_run", airflow.run_on(day(1)))
    airflow.clear(airflow.run_on(day(1)))
    rig.until("the re-run", lambda: len(airflow.started) == 3 and outcomes(first) == ["success"] * 2)

    second = create(rig, last=2, reprocess="completed")

    assert (outcomes(first), outcomes(second)) == (["taken_over"] * 2, ["queued"] * 2)


class TestLayout:
    @pytest.fixture
    def directionless(self, rig):
        """Of a schedule that we cannot work out, with its runs queued in no clear order."""
        rig.airflow.dag["timetable_summary"] = "Working days"
        rig.airflow.create_backfill(CreateBackfill("orders", day(1), day(3), "none").body())
        rig.airflow.run_on(day(2)).queued_at = timezone.now()
        rig.sync()
        assert Backfill.objects.get().order_source == "unknown"
        return Backfill.objects.get()

    def test_a_deleted_run_shifts_no_other_to_its_date(self, rig, directionless):
        del rig.airflow.runs[rig.airflow.run_on(day(1)).run_id]

        read_again(rig, directionless)

        linked = directionless.runs.exclude(outcome="deleted")
        assert [(place.logical_date, place.dag_run.logical_date) for place in linked.order_by("logical_date")] == [
            (day(2), day(2)),
            (day(3), day(3)),
        ]
        assert (1, "deleted") in places(directionless)

    def test_when_the_direction_shows_the_places_move_with_their_history(self, rig, directionless):
        rig.airflow.start(last := rig.airflow.run_on(day(3)))
        rig.sync()
        for number in (2, 1):
            rig.airflow.run_on(day(number)).queued_at = timezone.now()

        read_again(rig, directionless)

        assert places(directionless) == [(3, "running"), (2, "queued"), (1, "queued")]
        first = directionless.runs.get(ordinal=1)
        assert first.dag_run.run_id == last.run_id
        assert [entry["outcome"] for entry in first.history] == ["queued", "running"]
        assert directionless.is_reversed and not directionless.findings.exists()

    @pytest.mark.parametrize("is_ours", [True, False])
    def test_with_every_run_deleted_the_ordinals_stay(self, rig, is_ours):
        backfill = rig.launch(to_date="2025-01-01") if is_ours else create(rig, last=1)
        rig.airflow.runs.clear()

        read_again(rig, backfill)

        assert places(backfill) == [(1, "deleted")]


class TestMissingRuns:
    @pytest.fixture
    def short(self, rig):
        """Launches five dates, and `then` happens before we first look."""

        def launch(then):
            rig.airflow.fail("POST /backfills$", after=then)
            action = rig.request_launch()
            rig.turn()
            return action

        return launch

    @pytest.fixture
    def at_once(self, monkeypatch):
        for module in (missing_runs, layouts):
            monkeypatch.setattr(module, "QUIET_AFTER_CREATION", timedelta())

    def lose(self, rig, *numbers):
        return [rig.airflow.runs.pop(rig.airflow.run_on(day(number)).run_id) for number in numbers]

    def test_they_are_found_against_our_own_plan(self, rig, short, at_once):
        short(lambda: self.lose(rig, 4, 5))

        backfill = Backfill.objects.get()
        assert backfill.findings.get().summary == "Only 3 of its 5 dates were created"
        assert "missing_runs" not in blind_spots(backfill)
        read_again(rig, backfill)
        assert backfill.total == 3 and not backfill.findings.get().resolved_at

    def test_a_run_that_a_person_deleted_is_not_missing(self, rig, short, at_once):
        short(lambda: rig.airflow.record("delete_dag_run", *self.lose(rig, 4)))

        backfill = Backfill.objects.get()
        assert outcomes(backfill) == ["queued"] * 3 + ["deleted", "queued"] and not backfill.findings.exists()

    def test_nor_is_one_that_is_still_being_created(self, rig, short):
        late = []
        action = short(lambda: late.extend(self.lose(rig, 4, 5)))
        assert Backfill.objects.get().status == "creating"
        rig.airflow.runs |= {run.run_id: run for run in late}

        backfill = rig.finish(action).backfill

        assert outcomes(backfill) == ["queued"] * 5 and not backfill.findings.exists()


def test_while_nothing_can_move_it_asks_at_the_idle_rate(rig):
    backfill = create(rig)

    def pause():
        deployment = step(rig)
        return deployment.due_at - deployment.mirrored_at

    assert pause() <= BY_API.while_busy
    rig.airflow.dag["is_stale"] = True
    assert pause() > BY_API.while_busy
    backfill.refresh_from_db()
    assert (backfill.status, backfill.wait.cause) == ("queued", "dag_stale")
    rig.airflow.dag["is_stale"] = False
    assert pause() <= BY_API.while_busy


@pytest.mark.parametrize("what", ["backfill", "dag"])
def test_without_the_log_a_long_pause_is_no_stall(rig, what):
    airflow = rig.airflow
    airflow.refused["eventLogs"] = 403
    made = airflow.create_backfill(CreateBackfill("orders", day(1), day(3), "none").body())
    made.created_at -= 2 * stalled.SHORTEST_STALL
    for run in airflow.runs.values():
        run.queued_at -= 2 * stalled.SHORTEST_STALL

    for is_paused, status in ((True, "paused"), (False, "queued")):
        (vars(made) if what == "backfill" else airflow.dag)["is_paused"] = is_paused
        mirror.sync(rig.deployment, full=True)
        assert Backfill.objects.get().status == status

    assert not Backfill.objects.get().findings.exists()


def test_on_first_connecting_a_mismatch_waits_for_its_backfill_to_be_found(rig, monkeypatch):
    airflow = rig.airflow
    monkeypatch.setattr(api_changes, "DAGS_LISTED_PER_CYCLE", 1)
    monkeypatch.setattr(api_changes, "LOG_OVERLAP", timedelta())
    airflow.create_backfill(CreateBackfill("orders", day(1), day(1), "none").body())
    airflow.start(run := airflow.run_on(day(1)))
    airflow.end(run, "failed")
    for dag_id in ("another", "orders"):
        airflow.record("create_backfill", run, dag_id=dag_id, run_id=None)
    told = "finished with state success, but the task instance's state attribute is running."
    airflow.record("state mismatch", run, task_id="load", try_number=1, extra=told)
    # As with many backfills: too many runs are named to ask for each, and its id is not among the first tried.
    monkeypatch.setattr(api_runs, "MOST_BY_ID", 0)
    monkeypatch.setattr(api_changes.ApiChanges, "_probe", lambda *arguments: [])

    rig.sync()

    assert Finding.objects.get().backfill == Backfill.objects.get()
