import pytest

from backfills import repairs
from backfills.errors import PlainError
from backfills.models import Action, Finding
from dashboard.cli import main
from tests.support.fake_airflow import Crash, day
from tests.support.pages import page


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
    repair = repairs.preview(stranded)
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
def test_what_has_no_repair_says_what_to_do(watch, backfill, told):
    watched = watch("af321_2_open")
    finding = watched.backfill(backfill).findings.get()
    finding.deployment.api_url = "http://127.0.0.1:1"

    with pytest.raises(PlainError, match=told):
        repairs.request_repair(finding, user="admin")


def test_a_repair_that_the_preview_refuses_cannot_be_requested(stranded):
    stranded.backfill.runs.update(logical_date=None, partition_key="eu")

    with pytest.raises(PlainError, match="Stranded partitions cannot be repaired"):
        repairs.request_repair(stranded, user="admin")
    assert not Action.objects.filter(kind="repair").exists()
