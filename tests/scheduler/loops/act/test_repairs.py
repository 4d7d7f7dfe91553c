import pytest

from backfills import actions, repairs
from backfills.errors import PlainError
from backfills.models import Action, Backfill, Finding, Plan
from dashboard.cli import main
from scheduler.loops import mirror
from scheduler.loops.act import repair_preview
from tests.support.fake_airflow import Crash, day
from tests.support.pages import page, words
from tests.support.rig import outcomes


@pytest.fixture
def stranded(fake):
    """Ordinals 1, 2 and 4 were cleared after a cancel."""
    fake.failing = None
    fake.launch(conf='{"a": "<b>"}')
    fake.airflow.control(1, "cancel")
    for number in (1, 2, 4):
        fake.airflow.clear(fake.airflow.run_on(day(number)))
    fake.failing, fake.airflow.writes = (), []
    fake.sync()
    return Finding.objects.get()


def test_the_preview_lists_the_calls_that_are_then_made(fake, stranded, admin_client):
    repair = repair_preview.preview(stranded)
    html = page(admin_client, f"/findings/{stranded.pk}/repair/")
    assert "skips depends_on_past" in html and "&lt;b&gt;" in html and fake.airflow.writes == []

    for _ in range(2):
        admin_client.post(f"/findings/{stranded.pk}/repair/")
    fake.finish(Action.objects.get(kind="repair"))

    assert fake.airflow.writes == [call.partition(" {")[0] for call in repair.calls]


@pytest.mark.parametrize("crash", ["PATCH .*01-02", "POST /backfills$"])
def test_it_resumes_after_a_crash_and_resolves_only_with_the_cure(fake, stranded, crash):
    fake.airflow.fail(crash, after=Crash())
    repairs.request_repair(stranded, user="admin")

    def is_resolved():
        stranded.refresh_from_db()
        assert not stranded.resolved_at or len(fake.airflow.backfills) == 3
        return stranded.resolved_at

    fake.until("the cure", is_resolved)
    assert [date.day for date in fake.airflow.started] == [1, 2, 4]
    assert fake.airflow.backfills[2].dag_run_conf == {"a": "<b>"}


def test_it_checks_its_facts_again(fake, stranded):
    action = repairs.request_repair(stranded, user="admin")
    fake.airflow.end(fake.airflow.run_on(day(4)))

    fake.finish(action)

    assert fake.airflow.run_on(day(4)).state == "success" and len(fake.airflow.backfills) == 2


def test_the_command(stranded, capsys):
    assert main(["repair", str(stranded.pk)]) == 2
    assert "PATCH /dags/orders/dagRuns/backfill__2025-01-01" in capsys.readouterr().out
    assert not Action.objects.filter(kind="repair").exists()

    assert main(["repair", str(stranded.pk), "--yes"]) == 0
    assert main(["repair", "999999"]) == 2


@pytest.mark.parametrize(
    ("backfill", "told"),
    [(39, "no repair.*closes it by 20"), (23, "no repair. Let it run"), (26, "was not lost"), (34, "finish first")],
)
def test_what_has_no_repair_says_what_to_do(restore, backfill, told):
    watched = restore("af321_2_open")
    finding = watched.backfill(backfill).findings.get()
    finding.deployment.api_url = "http://127.0.0.1:1"

    with pytest.raises(PlainError, match=told):
        repairs.request_repair(finding, user="admin")


def test_a_repair_that_the_preview_refuses_cannot_be_requested(stranded):
    stranded.backfill.runs.update(logical_date=None, partition_key="eu")

    with pytest.raises(PlainError, match="Stranded partitions cannot be repaired"):
        repairs.request_repair(stranded, user="admin")
    assert not Action.objects.filter(kind="repair").exists()


def test_a_repair_on_a_paused_dag_says_that_nothing_runs(fake, stranded):
    fake.airflow.dag["is_paused"] = True
    fake.sync()
    finding, told = Finding.objects.get(), "DAG orders is paused, so nothing runs"

    assert told in repair_preview.preview(finding).notes[0]
    action = repairs.request_repair(finding, user="admin")
    fake.until("the first stretch", lambda: len(fake.airflow.backfills) == 2)
    action.refresh_from_db()
    assert told in action.message


def test_runs_stranded_by_a_cap_of_zero_are_repaired(fake):
    dates = {"from_date": day(1).isoformat(), "to_date": day(2).isoformat(), "run_backwards": False}
    native = fake.airflow.create_backfill(dates | {"reprocess_behavior": "none", "max_active_runs": 0})
    native.completed_at = native.created_at
    fake.sync()
    finding = Finding.objects.get()
    assert finding.backfill.status == "stranded"

    action = fake.finish(repairs.request_repair(finding, user="admin"))

    assert action.state == "done", action.message
    fake.until("both runs", lambda: len(fake.airflow.in_state("success")) == 2)


def test_a_repaired_finding_keeps_its_evidence_and_advises_nothing_more(fake, stranded, admin_client):
    before = (stranded.summary, stranded.evidence, stranded.facts)

    repairs.request_repair(stranded, user="ada")
    fake.until("the cure", lambda: stranded.refresh_from_db() or stranded.resolved_at)

    assert (stranded.summary, stranded.evidence, stranded.facts) == before
    assert stranded.advice == "Nothing more: it has been repaired."
    text = words(page(admin_client, f"/backfills/{stranded.backfill_id}/"))
    assert "1-2 January 2025, 4 January 2025 have been queued" in text and "repaired just now" in text
    assert "Repair…" not in text and "What to do" not in text


def test_the_backfills_that_a_repair_creates_name_its_person(fake, stranded, api):
    fake.finish(repairs.request_repair(stranded, user="ada"))
    assert [each["created_by"] for each in api.get("/backfills")["items"]] == ["ada", "ada", "admin"]


class TestOutOfOrder:
    @pytest.fixture
    def jumped(self, fake):
        """3 January started ahead of the two days before."""
        fake.failing = None
        backfill = fake.launch(max_active_runs="1")
        fake.airflow.start(fake.airflow.run_on(day(3)))
        fake.failing = ()
        fake.run_to(backfill, "success")
        fake.airflow.started = []
        return Finding.objects.get()

    def test_it_can_be_repaired_after_it_was_acknowledged_but_only_once(self, fake, jumped, admin_client):
        url = f"/backfills/{jumped.backfill_id}/"
        admin_client.post(f"/findings/{jumped.pk}/acknowledge/")
        assert "Repair…" in page(admin_client, url)

        admin_client.post(f"/findings/{jumped.pk}/repair/")
        fake.finish(Action.objects.get(kind="repair"))
        admin_client.post(f"/findings/{jumped.pk}/repair/")

        assert Action.objects.get(kind="repair").state == "done"
        assert [date.day for date in fake.airflow.started] == [1, 2, 3, 4, 5]
        assert "Repair…" not in page(admin_client, url)

    def test_its_plan_cannot_be_launched_again(self, fake, jumped):
        fake.finish(repairs.request_repair(jumped, user="admin"))

        fake.finish(actions.launch(Plan.objects.latest("pk"), user="admin"))

        assert Backfill.objects.filter(is_ordered=True).count() == 1

    def test_the_original_keeps_its_own_outcomes_and_times(self, fake, jumped):
        original = jumped.backfill
        starts = list(original.runs.order_by("ordinal").values_list("start_date", flat=True))
        action = repairs.request_repair(jumped, user="admin")

        def is_done():
            original.refresh_from_db()
            assert original.status == "success"
            return action.refresh_from_db() or action.state == "done"

        fake.until("the repair", is_done)

        assert outcomes(original) == ["taken_over"] * 5
        assert list(original.runs.order_by("ordinal").values_list("start_date", flat=True)) == starts

    def test_it_is_refused_while_a_retry_waits_for_a_worker(self, fake, jumped):
        fake.airflow.end(fake.airflow.run_on(day(4)), "failed")
        fake.airflow.publish(fake.database)
        mirror.sync(fake.deployment, full=True)
        fake.control(jumped.backfill, "retry")

        with pytest.raises(PlainError, match="Another retry of orders is under way"):
            repairs.request_repair(Finding.objects.get(pk=jumped.pk), user="admin")

    def test_a_date_that_ran_out_of_turn_leaves_the_finding_open(self, fake, jumped):
        action = repairs.request_repair(jumped, user="admin")
        fake.turn()
        held = fake.airflow.clear(fake.airflow.run_on(day(5)))
        held.state = "running"
        fake.airflow.in_state = lambda state, listed=fake.airflow.in_state: [r for r in listed(state) if r is not held]

        assert fake.finish(action).message.startswith("5 January 2025 could not be re-run in turn")
        assert Finding.objects.unresolved().filter(pk=jumped.pk).exists()

    def test_it_says_so_when_its_backfill_has_stopped(self, fake, jumped):
        fake.failing = (day(2),)
        action = repairs.request_repair(jumped, user="admin")
        fake.until("the stop", lambda: Backfill.objects.filter(status="stopped").exists())
        fake.work()

        action.refresh_from_db()
        assert "has stopped. Decide on its page." in action.message


def test_a_finding_that_a_person_ended_during_its_repair_is_not_called_repaired(fake, stranded):
    action = repairs.request_repair(stranded, user="admin")
    for number in (1, 2, 4):
        fake.airflow.end(fake.airflow.run_on(day(number)))

    fake.finish(action)

    stranded.refresh_from_db()
    assert stranded.resolved_at and not stranded.repaired_at
