"""What only a browser can show: swaps, focus, and the notices for a page that has stopped updating."""

import re

import pytest
from django.utils import timezone
from playwright.sync_api import expect

from tests.support.airflow_database import backfill_id
from tests.support.browser import signed_in_page
from tests.support.product import PASSWORD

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

        expect(page.locator("#attention .tally")).to_have_text("15")  # Its findings, and a failed backfill.
        page.get_by_role("button", name="Acknowledge").first.click()
        expect(page.locator("#attention .tally")).to_have_text("14")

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


@pytest.fixture
def page(product, airflow_db):
    airflow_db.load("af332_2_open")
    # Or on a slow machine its schedulers would fall silent during the test, and more findings open.
    airflow_db.sql("UPDATE job SET latest_heartbeat = '2999-01-01 00:00:00'")
    product.succeed("connect", "production", "--database", airflow_db.url)
    product.succeed("sync")
    with signed_in_page(product.up().url) as signed_in:
        yield signed_in


def test_slips_and_interruptions_lose_nothing(page):
    tally, acknowledge = page.locator("#attention .tally"), page.get_by_role("button", name="Acknowledge", exact=True)
    box = acknowledge.first.bounding_box()
    page.mouse.click(box["x"] + 5, box["y"] + 5)
    expect(tally).to_have_text("14")
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(page.get_by_role("button", name="Undo")).to_be_in_viewport()
    assert page.evaluate("sessionStorage.length") == 0  # Or the next sign-in would say that it was not sent.
    page.get_by_role("button", name="Undo").click()
    expect(tally).to_have_text("15")

    page.context.set_offline(True)
    acknowledge.first.click()
    expect(page.get_by_text("Connection lost")).to_be_visible()
    page.context.set_offline(False)
    expect(page.get_by_text("Connection lost")).to_be_hidden()
    expect(page.get_by_text("That did not go through")).to_be_visible()

    page.goto("/findings/?show=all&backfill=1")
    page.get_by_label("Severity").select_option("warning")
    expect(page).to_have_url(re.compile("backfill=1"))

    for lost_cookies in ("backfillwatch_session", re.compile("backfillwatch")):
        page.goto("/backfills/new/")
        page.get_by_label("Note").fill("three weeks of wrong data")
        page.get_by_text("Choose the kind yourself").click()
        page.get_by_label("Ordered").check()
        page.context.clear_cookies(name=lost_cookies)
        page.get_by_role("button", name="Preview the plan").click()
        if not isinstance(lost_cookies, str):
            page.get_by_role("link", name="Open it again").click()
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password").fill(PASSWORD)
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_text("nothing was sent")).to_be_visible()
        expect(page.get_by_label("Note")).to_have_value("three weeks of wrong data")
        expect(page.get_by_label("Ordered")).to_be_visible()
        expect(page.get_by_label("Ordered")).to_be_checked()


def test_at_phone_width_and_by_keyboard(page):
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto("/preferences/")
    page.get_by_label("Time zone").select_option("America/Argentina/ComodRivadavia")
    page.get_by_role("button", name="Save").click()
    sign_out = page.get_by_role("button", name="Sign out").bounding_box()
    assert sign_out["x"] + sign_out["width"] <= 390 and sign_out["y"] < 30

    page.locator("#attention a.name").first.click()
    expect(page.locator(".finding:target")).to_be_in_viewport()
    expect(page.locator("#panel")).to_have_count(0)

    page.locator("#run-2").click()
    page.locator("#close-panel").press("Enter")
    expect(page.locator("#panel")).to_have_count(0)
    expect(page.locator("#run-2")).to_be_focused()

    page.get_by_role("button", name="Acknowledge", exact=True).first.press("Enter")
    expect(page.get_by_role("button", name="Undo")).to_be_visible()
    expect(page.locator(".finding:focus")).to_have_count(1)
