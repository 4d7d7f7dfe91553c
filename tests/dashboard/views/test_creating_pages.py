import re
from datetime import timedelta

import pytest

from backfills.models import Action, Deployment, Plan
from dashboard.cli import main
from scheduler.loops import plan
from tests.support.fake_airflow import day
from tests.support.pages import page, words

FORM = "/backfills/new/"
REQUEST = {"deployment": "production", "dag": "orders", "from_date": "2025-01-01", "to_date": "2025-01-05"}
MARKUP = "<script>alert(1)</script>"


def preview(client, **fields):
    url = client.post(FORM, REQUEST | fields)["Location"]
    assert "Waiting for a worker" in page(client, url)
    plan.step(Plan.objects.latest("pk").pk)
    return client.get(url, follow=True).content.decode()


def test_mistakes_stand_beside_their_fields_and_nothing_typed_is_lost(admin_client, fake):
    fields = {"from_date": "05/06/2026", "conf": '{"a": 1,}', "note": MARKUP}

    html = admin_client.post(FORM, REQUEST | fields).content.decode()

    assert 'id="id_from_date_error" role="alert"><p>&#x27;05/06/2026&#x27; is ambiguous' in html
    assert 'id="id_conf_error" role="alert"><p>Conf, line 1, column 8' in html
    assert 'value="&lt;script&gt;' in html and MARKUP not in html
    assert not Plan.objects.exists()


def test_a_blocker_from_airflow_returns_to_the_form_with_its_way_out(admin_client, fake):
    fake.airflow.add_run(day(1), "failed")

    html = preview(admin_client, to_date="2025-01-01")

    offer = f"{FORM}?plan={Plan.objects.get().pk}&amp;reprocess=failed"
    assert "Nothing is left to run" in html and offer in html
    assert '<option value="failed" selected>' in admin_client.get(offer.replace("&amp;", "&")).content.decode()


def test_from_the_preview_to_the_backfill(admin_client, fake):
    fake.airflow.add_run(day(2))
    html = preview(admin_client, note=MARKUP, max_active_runs="1")
    assert 'class="cell skip" title="2: 2025-01-02, skip (already succeeded)"' in html
    assert "Launch 4 runs" in html and "Use ordered" in html

    url = admin_client.post(f"/plans/{Plan.objects.get().pk}/launch/")["Location"]
    fake.finish(Action.objects.get())

    html = admin_client.get(url, follow=True).content.decode()
    assert 'id="grid"' in html and "&lt;script&gt;" in html and MARKUP not in html
    assert "Launch orders #1 Done" in words(page(admin_client, "/activity/"))


def test_cancel_says_what_becomes_of_the_runs(admin_client, fake):
    backfill = fake.launch(max_active_runs="2")
    fake.sync()

    text = words(page(admin_client, f"/backfills/{backfill.pk}/cancel/"))

    assert (
        f"{backfill.runs.filter(outcome='queued').count()} queued run" in text and "2 running runs will go on" in text
    )
    assert not backfill.actions.filter(kind="cancel").exists()


@pytest.mark.parametrize(
    ("kind", "fields", "told"),
    [
        ("set_cap", {"cap": "0"}, "from 1 to"),
        ("retry", {"pick": "1-x"}, "should look like"),
        ("resume", {}, "not paused"),
    ],
)
def test_a_control_that_cannot_apply_says_why(admin_client, fake, kind, fields, told):
    backfill = fake.launch(mode="ordered")
    assert told in admin_client.post(f"/backfills/{backfill.pk}/{kind}/", fields, follow=True).content.decode()
    assert Action.objects.count() == 1


def test_a_watch_only_deployment_says_so_and_takes_no_writes(admin_client, fake):
    backfill = fake.launch()
    Deployment.objects.update(is_watch_only=True)

    for url in (FORM, f"/backfills/{backfill.pk}/", f"/dags/{backfill.dag_id}/"):
        assert "is watch-only" in page(admin_client, url)
    admin_client.post(f"/backfills/{backfill.pk}/pause/")
    admin_client.post(FORM, REQUEST)
    assert (Action.objects.count(), Plan.objects.count()) == (1, 1)


class TestDagPage:
    def test_periods_by_outcome_and_origin_with_gaps_to_fill(self, admin_client, fake):
        fake.airflow.dag["next_dagrun_logical_date"] = day(9)
        fake.airflow.add_run(day(1), queued_at=day(1) + timedelta(seconds=2))
        fake.airflow.add_run(day(2), "failed")
        fake.airflow.add_run(day(3), run_type="manual")
        fake.airflow.add_run(day(4), clear_number=1)
        fake.airflow.add_run(day(5), run_type="backfill")
        fake.airflow.add_run(day(7))
        fake.sync()
        Deployment.objects.update(history_starts_at=None)

        html = page(admin_client, f"/dags/{fake.deployment.dags.get().pk}/", year=2025)

        told = ["succeeded (scheduled)", "failed (catch-up)", "succeeded (manual)", "succeeded (cleared)"]
        told += ["succeeded (backfill)", "gap", "succeeded (catch-up)", "gap", "not reached by the scheduler"]
        assert all(f'title="2025-01-0{number}: {text}"' in html for number, text in enumerate(told, start=1))
        assert "Fill these 2 gaps" in html and "<b>2</b> gaps<" in html
        assert "from_date=2025-01-06+00%3A00%3A00%2B00%3A00&amp;to_date=2025-01-08" in html

    def test_dates_older_than_the_mirror_are_not_called_gaps(self, admin_client, fake):
        Deployment.objects.update(history_starts_at=day(32))
        html = page(admin_client, f"/dags/{fake.deployment.dags.get().pk}/", year=2025)
        assert 'title="2025-01-31: older than the mirror"' in html and 'title="2025-02-01: gap"' in html

    def test_what_unpausing_would_create(self, admin_client, fake):
        today = fake.deployment.airflow_now().replace(hour=0, minute=0, second=0, microsecond=0)
        first = today - timedelta(days=9)
        fake.airflow.dag |= {"is_paused": True, "catchup": True, "next_dagrun_logical_date": first}
        fake.sync()

        text = words(page(admin_client, f"/dags/{fake.deployment.dags.get().pk}/"))

        assert f"Unpausing creates 10 runs from {first:%Y-%m-%d}" in text

    def test_every_real_dag_renders(self, admin_client, restore):
        dags = restore("af332_2_open").deployment.dags.all()
        assert "orders_sync" in page(admin_client, "/dags/", q="ORDERS")
        for dag in dags[:5]:
            for query in ({}, {"year": 1}, {"year": 2025, "month": 0}):
                assert dag.name in page(admin_client, f"/dags/{dag.pk}/", **query)


class TestCreateCommand:
    CREATE = ("create", "production", "orders")

    def test_blockers_are_plain_lines_with_status_2(self, fake, capsys):
        assert main([*self.CREATE, "--from", "2025-02-01", "--to", "2025-01-01", "--yes"]) == 2
        assert capsys.readouterr().err.startswith("backfillwatch: From (2025-02-01 00:00 UTC) is after to")

    def test_a_dates_file(self, fake, capsys, tmp_path):
        (tmp_path / "dates.csv").write_bytes(b"\xef\xbb\xbfday\r\n2025-01-09\r\n\r\n2025-01-02\r\n")

        assert main([*self.CREATE, "--ordered", "--dates-file", str(tmp_path / "dates.csv"), "--yes"]) == 0

        assert "Accepted as action" in capsys.readouterr().out
        assert [run.period.date for run in Action.objects.get().plan.runs] == [day(2), day(9)]


def test_the_picker_searches_on_the_server(fake, admin_client):
    for name in (*(f"team_{number:03}" for number in range(300)), "daily_ORDERS"):
        fake.deployment.dags.create(name=name, is_stale=False)

    def offered(path):
        return re.findall(r'<option value="(\w*(?:team|orders)\w*)">', admin_client.get(path).text, re.IGNORECASE)

    assert len(offered("/backfills/new/")) == 50
    assert offered("/backfills/new/dags/?deployment=production&dag=+ord") == ["orders", "daily_ORDERS"]
    assert offered("/backfills/new/dags/?deployment=production&dag=%25") == []
