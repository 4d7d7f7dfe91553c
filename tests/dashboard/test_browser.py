"""What only a browser can show: swaps, focus, and the notices for a page that has stopped updating."""

import re

import pytest
from django.utils import timezone
from playwright.sync_api import expect

from tests.support.airflow_database import backfill_id
from tests.support.browser import signed_in_page

pytestmark = pytest.mark.servers


def test_from_the_connect_form_to_a_live_grid(product, airflow_db):
    airflow_db.load("af332_2_open")
    with signed_in_page(product.up().url) as page:
        address = page.get_by_label("Database address")
        address.fill("postgresql://airflow:hunter2@127.0.0.1:1/airflow")
        page.get_by_role("button", name="Test and connect").click()
        expect(page.get_by_text("the connection was refused")).to_be_visible()
        expect(address).to_have_value(re.compile("hunter2"))
        address.fill(airflow_db.url)
        page.get_by_role("button", name="Test and connect").click()

        expect(page.locator("#attention .tally")).to_have_text("14")
        page.get_by_role("button", name="Acknowledge").first.click()
        expect(page.locator("#attention .tally")).to_have_text("13")

        page.get_by_label("Search DAGs").press_sequentially("returns_export")
        expect(page.locator(".backfills tbody tr")).to_have_count(1)
        assert page.url.endswith("/?q=returns_export")
        page.get_by_role("link", name="returns_export").click()

        page.locator("#grid").focus()
        for key in ("ArrowRight", "ArrowRight", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("#panel h2")).to_have_text("Ordinal 2")
        page.set_viewport_size({"width": 1200, "height": 400})
        page.evaluate("scrollTo(0, 120)")
        airflow_db.update_run(backfill_id("pause_bf"), 6, state="failed", end_date=timezone.now())
        expect(page.locator("#run-6")).to_have_class("cell marked_failed")
        expect(page.locator("#run-2")).to_be_focused()
        expect(page.locator("#panel h2")).to_have_text("Ordinal 2")
        assert page.evaluate("scrollY") == 120
        page.keyboard.press("Escape")
        expect(page.locator("#panel")).to_have_count(0)

        page.context.set_offline(True)
        expect(page.get_by_text("Connection lost")).to_be_visible()
        page.context.set_offline(False)
        expect(page.get_by_text("Connection lost")).to_be_hidden()
        page.context.clear_cookies()
        expect(page.get_by_text("You are signed out")).to_be_visible()
        expect(page.locator("#run-6")).to_be_visible()
