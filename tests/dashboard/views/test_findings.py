"""Acknowledging, undoing it, and what resolves a finding."""

from dataclasses import replace

import pytest
from django.utils import timezone

from backfills import findings
from backfills.models import Finding
from backfills.progress.summary import Summary
from dashboard.cli import main
from tests.support.pages import page, words


def acknowledge_all():
    for finding in Finding.objects.all():
        findings.acknowledge(finding, user="ada", now=timezone.now())


@pytest.mark.parametrize("scenario", ["cancel_clear", "race_done"])
def test_acknowledging_can_be_undone(admin_client, restore, scenario):
    finding = restore("af332_2_open").backfill(scenario).findings.get()
    undo = f"/findings/{finding.pk}/unacknowledge/"
    admin_client.post(f"/findings/{finding.pk}/acknowledge/")
    assert all(undo in page(admin_client, url) for url in ("/", "/findings/", f"/backfills/{finding.backfill_id}/"))

    admin_client.post(undo)

    assert finding in Finding.objects.needing_attention()
    assert undo not in page(admin_client, "/")


def test_undoing_does_not_bring_back_what_has_ended(api, restore):
    finding = restore("af332_2_open").backfill("cancel_clear").findings.get()
    api.post(f"/findings/{finding.pk}/acknowledge", expect=200)
    findings.resolve_conditions(finding.backfill, timezone.now())

    assert api.post(f"/findings/{finding.pk}/unacknowledge", expect=200)["resolved_at"]


def test_the_overview_does_not_call_acknowledged_faults_gone(admin_client, restore):
    restore("af332_2_open")
    acknowledge_all()

    text = words(page(admin_client, "/"))

    assert "Nothing needs attention" not in text
    assert f"{Finding.objects.unresolved().count()} acknowledged findings are still open" in text
    assert "will never start" in page(admin_client, "/findings/", show="open")


@pytest.mark.parametrize("is_closed_first", [True, False])
def test_an_acknowledged_orphan_that_airflow_has_closed_leaves_check_clean(fake, is_closed_first):
    dates = {"from_date": "2025-01-05T00:00Z", "to_date": "2025-01-01T00:00Z", "run_backwards": False}
    fake.airflow.create_backfill(dates | {"reprocess_behavior": "none", "max_active_runs": 1})
    fake.turn() if is_closed_first else fake.sync()
    assert main(["check", "production"]) == 1

    acknowledge_all()
    fake.turn()
    assert main(["sync", "--full"]) == 0

    assert main(["check", "production"]) == 0
    assert Finding.objects.get().acknowledged_by == "ada"


def test_a_kind_that_was_not_judged_is_not_resolved(restore):
    backfill = restore("af332_2_open").backfill("cancel_clear")
    whole = replace(Summary(backfill).whole, unjudged=frozenset({"stranded_runs"}))

    findings.review_backfill(backfill, whole, timezone.now())

    assert backfill.findings.get().resolved_at is None


def test_a_filter_by_backfill_is_part_of_the_filter_form(admin_client, restore):
    backfill = restore("af332_2_open").backfill("cancel_clear")
    html = page(admin_client, "/findings/", backfill=backfill.pk)
    assert f'<option value="{backfill.pk}" selected>{backfill}' in html
