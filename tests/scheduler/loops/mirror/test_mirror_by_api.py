import shlex
import sys
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.utils import timezone

from backfills.models import Backfill, Deployment
from scheduler.airflow.api import inference, reader, rest, rows
from scheduler.airflow.api.client import CreateBackfill
from scheduler.airflow.api.inference import KnownRun
from scheduler.connecting import BadConnection, Connection, connect
from scheduler.loops import mirror
from scheduler.loops.mirror import api_changes, cycle, full_read, polling_policy
from tests.support import records
from tests.support.fake_airflow import URL, FakeAirflow, day
from tests.support.pages import page, words
from tests.support.records import at, run
from tests.support.rig import Rig, outcomes
from tests.support.watching_by_api import ByApi


@pytest.fixture
def by_api(db, airflow_db, monkeypatch):
    monkeypatch.setattr(reader, "CUT_MARGIN", timedelta())
    return Rig(FakeAirflow().install(monkeypatch), airflow_db, by_api=True)


def created_elsewhere(rig, last=5, **options):
    rig.airflow.create_backfill(CreateBackfill("orders", day(1), day(last), "none", **options).body())
    rig.sync()
    return Backfill.objects.latest("pk")


def test_the_page_labels_inferred_order_and_what_is_not_checked(by_api, admin_client):
    by_api.airflow.add_run(day(2))
    backfill = by_api.run_to(created_elsewhere(by_api, is_reversed=True), "success")

    assert backfill.is_reversed and outcomes(backfill) == ["success"] * 3 + ["skipped", "success"]
    text = words(page(admin_client, f"/backfills/{backfill.pk}/"))
    assert "Order inferred" in text and "Not checked: missing runs" in text
    assert not backfill.findings.exists()


def test_with_no_sign_of_its_direction_order_is_not_judged(by_api, admin_client):
    backfill = created_elsewhere(by_api, last=1)
    assert "out of order (nothing shows its direction)" in words(page(admin_client, f"/backfills/{backfill.pk}/"))


def test_a_user_who_may_not_read_the_log_is_told_what_that_hides(by_api, admin_client):
    backfill = created_elsewhere(by_api)
    by_api.airflow.fail("eventLogs", before=403)
    by_api.sync()
    assert "state mismatch (the API user may not" in words(page(admin_client, f"/backfills/{backfill.pk}/"))


def test_a_jump_is_found_by_following_the_queue(by_api):
    backfill = created_elsewhere(by_api)
    by_api.airflow.start(by_api.airflow.run_on(day(4)))

    by_api.sync()

    assert backfill.findings.get().summary == "4 January started ahead of 1-3 January"


def test_a_long_cycle_spends_as_long_again_on_unread_backfills(db, monkeypatch):
    watched = ByApi(monkeypatch)
    for number in range(1, 21):
        watched.create(number, number)
        watched.run_all()
    a_second_a_request = SimpleNamespace(time=time.time, monotonic=lambda: len(watched.airflow.requests))
    for module in (cycle, full_read):
        monkeypatch.setattr(module, "time", a_second_a_request)

    watched.step()

    assert 3 < Backfill.objects.exclude(status="reading").count() < Backfill.objects.count()


def test_idle_with_a_thousand_dags_it_stays_under_a_request_a_second(by_api, monkeypatch):
    airflow = by_api.airflow
    by_api.run_to(created_elsewhere(by_api), "success")
    airflow.idle_dags = [airflow.dag | {"dag_id": f"idle_{number}"} for number in range(999)]
    Deployment.objects.update(cursor={})
    airflow.requests.clear()
    clock = SimpleNamespace(seconds=1_000_000.0)
    for module in (api_changes, cycle):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: clock.seconds, monotonic=lambda: 0))

    while clock.seconds < 1_000_600:
        Deployment.objects.update(due_at=timezone.now())
        mirror.step(by_api.deployment.pk)
        clock.seconds += polling_policy.BY_API.while_idle.total_seconds()

    assert (by_api.deployment.dags.count(), Deployment.objects.get().error) == (1000, "")
    assert 100 < len(airflow.requests) < 600
    assert not any("updated_at" in url for url in airflow.requests)


def test_a_long_retry_after_is_honoured(by_api, monkeypatch):
    def refuse(*arguments, **options):
        raise rest.ApiError("Airflow's API asks for fewer requests.", 429, retry_after=300)

    monkeypatch.setattr(rest.Api, "call", refuse)
    Deployment.objects.update(due_at=timezone.now())
    mirror.step(by_api.deployment.pk)

    assert Deployment.objects.get().due_at > timezone.now() + timedelta(seconds=290)


def test_rows_that_move_between_pages_are_neither_lost_nor_doubled(by_api):
    airflow = by_api.airflow
    runs = [airflow.add_run(day(number), "running") for number in range(1, 251)]
    airflow.fail("dagRuns", after=lambda: [airflow.end(each) for each in runs[:30]])

    listed = rest.Api(URL).pages("/dags/orders/dagRuns", "dag_runs", identity="dag_run_id", state="running")

    assert [row["dag_run_id"] for row in listed] == [each.run_id for each in runs]


def test_what_happened_after_the_cut_is_taken_back():
    row = {"dag_id": "d", "dag_run_id": "r", "state": "success", "run_type": "backfill", "logical_date": None}
    row |= {
        name: at(n).isoformat() for name, n in (("run_after", 0), ("queued_at", 1), ("start_date", 5), ("end_date", 9))
    }
    assert [rows.run(row, at(cut)).state for cut in (4, 6, 10)] == ["queued", "running", "success"]


class TestOwner:
    FIRST = records.whole().backfill
    SKIPPING = FIRST._replace(airflow_id=8, created_at=at(100))
    REPROCESSING = SKIPPING._replace(reprocess="completed")

    @pytest.mark.parametrize(
        ("record", "later", "held", "by_hand", "owner"),
        [
            (run(1), SKIPPING, None, False, 7),
            (run(101, run_id="scheduled__kept_its_id"), REPROCESSING, None, False, 8),
            (run(101), REPROCESSING, KnownRun(7, at(1)), False, 8),
            (run(500), SKIPPING, None, True, 7),
            (run(500), SKIPPING, KnownRun(7, at(1)), False, 7),
            (run(1, run_type="manual", run_id="backfill__lookalike"), SKIPPING, None, False, None),
        ],
    )
    def test_it_goes_by_type_range_and_time(self, record, later, held, by_hand, owner):
        assert inference.owner(record, [self.FIRST, later], held, by_hand=by_hand) == owner


class TestTokenCommand:
    @pytest.fixture
    def calls(self, db, tmp_path, monkeypatch):
        script = (
            f"import pathlib; f = pathlib.Path({str(tmp_path / 'calls')!r}); f.open('a').write('x'); print('t0ken')"
        )
        monkeypatch.setenv("BACKFILLWATCH_TOKEN_COMMAND_MY_CLOUD", shlex.join([sys.executable, "-c", script]))
        return tmp_path / "calls"

    def test_it_is_run_again_only_when_the_token_expires(self, calls, monkeypatch):
        airflow = FakeAirflow().install(monkeypatch)
        deployment = connect(Connection("my-cloud", api_url=URL, is_from_shell=True))
        mirror.sync(deployment)
        assert calls.read_text() == "x"

        airflow.fail("eventLogs", before=401)
        mirror.sync(deployment)

        assert calls.read_text() == "xx" and not any("auth/token" in url for url in airflow.requests)

    def test_a_form_cannot_choose_where_its_token_goes(self, calls):
        with pytest.raises(BadConnection, match="backfillwatch connect"):
            connect(Connection("my-cloud", api_url=URL))
        assert not calls.exists()

    def test_a_failure_does_not_show_its_output(self, db, monkeypatch):
        FakeAirflow().install(monkeypatch)
        monkeypatch.setenv("BACKFILLWATCH_TOKEN_COMMAND_CLOUD", "sh -c 'echo s3cret; exit 3'")
        with pytest.raises(BadConnection, match="sh exited with status 3") as raised:
            connect(Connection("cloud", api_url=URL, is_from_shell=True))
        assert "s3cret" not in str(raised.value)
