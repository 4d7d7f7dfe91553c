import re
from datetime import timedelta

import pytest
from django.core.cache import caches
from django.urls import reverse
from django.utils import timezone

from backfills.models import Backfill, BackfillRun, Deployment, Finding, Outline
from backfills.progress import outlines
from dashboard.presenters import grid
from tests.support.alerting import find, running_backfill
from tests.support.pages import page, words

MARKUP = '<img src=x onerror="alert(1)">'


def backfill_url(backfill):
    return reverse("backfill", args=[backfill.pk])


def test_a_poll_after_the_login_expired_gets_401(client, db):
    assert client.get("/", headers={"HX-Request": "true"}).status_code == 401


def test_a_backfill_folds_the_evidence_of_findings_that_repeat_a_kind(admin_client):
    backfill = running_backfill()
    find(backfill)
    for key in "abc":
        find(backfill, kind="state_mismatch", severity="warning", key=key)

    html = page(admin_client, backfill_url(backfill))

    assert (html.count("The evidence."), html.count('<details id="evidence-')) == (4, 2)


class TestOverview:
    def test_attention_comes_first_and_worst_first(self, admin_client, restore):
        restore("af332_2_open")
        text = words(page(admin_client, "/"))

        assert re.search(r"Needs attention 15 .*?Action Critical .* Ended .* Active \d+ .* Finished \d+", text)
        assert "Stranded Airflow says completed" in text

    def test_search_and_filters_are_in_the_address(self, admin_client, restore):
        restore("af332_2_open")
        assert "Active 0" in words(page(admin_client, "/", q=" INVOICES_sync "))
        assert "Finished 1 " in words(page(admin_client, "/", q="invoices_sync"))
        assert "Active 2 " in words(page(admin_client, "/", status="stranded"))
        assert "No finished backfill matches" in page(admin_client, "/", deployment="other")

    @pytest.mark.parametrize("query", ["page=x", "page=-1&active_page=999", "status=nonsense", "q=%25_'"])
    def test_odd_queries_give_a_page(self, admin_client, restore, query):
        restore("af332_6_natural_two_schedulers")
        assert admin_client.get(f"/?{query}").status_code == 200

    def test_queries_do_not_grow_with_the_backfills(self, admin_client, restore, django_assert_max_num_queries):
        restore("af332_2_open")
        with django_assert_max_num_queries(16):
            page(admin_client, "/")

    def test_a_failure_is_named_and_the_data_is_marked_stale(self, admin_client, restore):
        watched = restore("af332_2_open")
        watched.airflow.sql("DROP TABLE log")
        watched.step()

        for url in ("/", "/findings/", "/deployments/", backfill_url(watched.backfill("serial"))):
            text = words(page(admin_client, url))
            assert "it has no table log" in text and "stale" in text

    def test_stopped_loops_are_not_shown_as_all_clear(self, admin_client, restore):
        restore("af332_6_natural_two_schedulers")
        assert "Nothing needs attention" in page(admin_client, "/")

        Deployment.objects.update(mirrored_at=timezone.now() - timedelta(minutes=5))

        text = words(page(admin_client, "/"))
        assert "is stale" in text and "Nothing needs attention" not in text


class TestPolling:
    @pytest.fixture(autouse=True)
    def same_minute(self, monkeypatch):
        monkeypatch.setattr("dashboard.views.live._minute", lambda: 0)

    @pytest.mark.parametrize("role", ["viewer", "operator", "admin", "superuser"])
    def test_an_unchanged_page_costs_three_queries(self, client_as, role, restore, django_assert_num_queries):
        watched, client = restore("af332_2_open"), client_as(role)
        for url in ("/", "/findings/", backfill_url(watched.backfill("serial"))):
            revision = client.get(url)["X-Revision"]
            watched.step()
            with django_assert_num_queries(3):
                assert client.get(url, headers={"X-Revision": revision}).status_code == 204

    def test_a_changed_run_brings_the_live_part_only(self, admin_client, restore):
        watched = restore("af332_2_open")
        backfill = watched.backfill("pause_bf")
        revision = admin_client.get(backfill_url(backfill))["X-Revision"]
        ordinal = backfill.runs.filter(outcome="queued").earliest("ordinal").ordinal
        watched.airflow.update_run(backfill.airflow_id, ordinal, state="running", start_date=timezone.now())
        watched.step()

        html = admin_client.get(backfill_url(backfill), headers={"X-Revision": revision}).content.decode()

        assert f'id="run-{ordinal}" class="cell running"' in html
        assert "<html" not in html


class TestBackfill:
    def test_the_jumper_is_marked_in_the_grid_and_the_chart(self, admin_client, restore):
        html = page(admin_client, backfill_url(restore("af332_2_open").backfill("race_done")))

        assert re.findall(r'id="run-(\d+)" class="[^"]*flagged', html) == ["3"]
        assert re.findall(r'class="jump"[^>]*><title>Ordinal (\d+)', html) == ["3"]

    @pytest.mark.parametrize(
        ("scenario", "ordinal", "told"),
        [
            ("cancel", 5, "cancelled before this run started"),
            ("marked", 5, "Anonymous asked Airflow to mark as success"),
            ("skipped", 2, "already had a queued or running run"),
            ("deleted", 2, "deleted from Airflow"),
            ("reprocess", 2, "Open backfill #18"),
            ("retry", 1, "load1failedload2success"),
            ("mm_queued", 1, "State mismatch logged for load, try 1"),
        ],
    )
    def test_the_panel_explains_a_run(self, admin_client, restore, scenario, ordinal, told):
        assert told in words(page(admin_client, backfill_url(restore("af332_2_open").backfill(scenario)), run=ordinal))

    def test_every_backfill_renders_with_odd_queries(self, admin_client, restore):
        restore("af332_2_open")
        for backfill in Backfill.objects.all():
            assert backfill.dag.name in page(admin_client, backfill_url(backfill), run=1)
        for query in ({"run": "99999999999999999999"}, {"run": "²"}, {"from": 9, "to": 2}, {"run": 9999}):
            assert 'id="panel"' not in page(admin_client, backfill_url(backfill), **query)

    def test_a_large_grid_groups_by_worst_outcome_and_drills_down(self, admin_client, watch, monkeypatch):
        backfill = watch("af321_7_natural_large").backfill(1)
        BackfillRun.objects.filter(ordinal=7).update(outcome="failed")
        monkeypatch.setattr(grid, "MOST_CELLS", 300)

        html = page(admin_client, backfill_url(backfill))

        assert html.count('<a id="run-') == 220
        assert 'id="run-6" class="cell failed" title="6-10: 1 failed, 4 succeeded"' in html
        zoomed = page(admin_client, backfill_url(backfill), **{"from": 1001, "to": 2000})
        assert zoomed.count('<a id="run-') == 96

    def test_times_follow_the_chosen_zone_and_logical_dates_the_dags(self, admin_client, restore):
        url = backfill_url(restore("af332_2_open").backfill("race_done"))
        admin_client.post("/preferences/", {"zone": "America/New_York", "theme": "dark"})

        html = page(admin_client, url)

        assert "Range2025-01-02 to 2025-01-05 (UTC)" in words(html) and 'title="3: 2025-01-04, ' in html
        assert re.search(r"4 January 2025 started at <time [^>]*UTC\">[\d :-]+</time> while", html)
        assert 'data-theme="dark"' in html


def test_text_from_airflow_stays_text(admin_client, restore):
    watched = restore("af332_2_open")
    airflow = watched.airflow
    for table in ("dag", "backfill", "dag_run", "log", "task_instance"):
        airflow.update(table, {"dag_id": "reviews_daily"}, dag_id=MARKUP)
    airflow.update(
        "backfill",
        {"dag_id": MARKUP},
        dag_run_conf={"a": MARKUP},
        created_at=timezone.now() - timedelta(days=1),
    )
    airflow.update("backfill_dag_run", {"backfill_id": 28}, partition_key=MARKUP)
    airflow.log("state mismatch", airflow.run_at(28, 1), task_id=MARKUP, try_number=1)
    watched.sync()

    for url in ("/?q=img", "/findings/?q=img", f"{backfill_url(watched.backfill(28))}?run=1"):
        html = admin_client.get(url).content.decode()
        assert "&lt;img src=x" in html and "<img src=x" not in html


def test_acknowledging_takes_a_finding_off_the_list(admin_client, restore):
    finding = restore("af332_2_open").backfill("cancel_clear").findings.get()
    url = reverse("acknowledge", args=[finding.pk])
    assert admin_client.get(url).status_code == 405

    assert admin_client.post(url, headers={"Referer": "https://elsewhere.example/"})["Location"] == "/"

    assert f'id="finding-{finding.pk}"' not in page(admin_client, "/findings/")
    assert "acknowledged by admin" in page(admin_client, "/findings/", show="acknowledged")
    assert Finding.objects.needing_attention().count() == 13


def test_a_stored_outline_draws_what_the_runs_themselves_do(watch, admin_client, monkeypatch):
    monkeypatch.setattr(grid, "MOST_CELLS", 100)
    monkeypatch.setattr(outlines, "STORED_ABOVE", 100)
    watched = watch("af321_7_natural_large")
    watched.airflow.update_run(1, 151, state="failed", start_date=timezone.now(), end_date=timezone.now())
    watched.step()

    def pictures():
        caches["template_fragments"].clear()
        return admin_client.get(f"/backfills/{watched.backfill(1).pk}/").text.partition('id="pictures"')[2]

    from_the_outline = pictures()
    assert Outline.objects.all().delete()[0] == 1
    assert "141-160: 1 failed, 9 queued, 10 succeeded" in from_the_outline
    assert from_the_outline == pictures()
