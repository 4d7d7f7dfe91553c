"""`up --demo` from start to stop, installed from a wheel. It brings its own Airflow, on SQLite."""

import pytest
from playwright.sync_api import expect

from scheduler.airflow.api.rest import Api
from tests.support.browser import signed_in_page
from tests.support.installing import install, wheel
from tests.support.product import is_alive
from tests.support.styles import assert_styled

pytestmark = pytest.mark.live

KINDS = ("Out of order", "Stranded runs", "State mismatch", "Orphan backfill", "Hidden failure", "Blocked")


def test_the_demo_shows_live_backfills_and_each_of_its_faults(product, tmp_path, monkeypatch):
    install(wheel(tmp_path), product, monkeypatch)
    assert_styled(product.up("--demo").signed_in(), "/admin/", "Deployments")
    with signed_in_page(product.url) as page:
        expect(page.get_by_text("Airflow is starting")).to_be_visible()
        assert product.wait_for_output("Demo: (ready|stopped short.*)", seconds=600)[1] == "ready"

        page.goto("/findings/")
        for kind in KINDS:
            expect(page.locator(".finding", has_text=f"{kind} · finding")).to_have_count(1, timeout=180_000)
        expect(page.get_by_text("21 January started ahead of 1-20 January")).to_be_visible()

        expect(page.locator(".finding", has_text="Stale downstream · finding")).to_have_count(4)
        stale = page.locator(".finding", has_text="footfall_daily was built from old data")
        stale.get_by_role("button", name="Plan the rebuild").click()
        expect(page.get_by_role("button", name="Launch 3 runs")).to_be_visible()

        page.goto("/findings/")
        page.locator(".finding", has_text="Hidden failure").get_by_role("link", name="revenue_mart").click()
        page.locator("#matrix .failed").first.click()
        expect(page.locator("#panel .log")).to_contain_text("no exchange rate for CHF on 2025-04-02")
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.get_by_role("link", name="Report").click()
        page.get_by_role("button", name="Copy as Markdown").click()
        expect(page.get_by_text("Copied.")).to_be_visible()
        assert page.evaluate("navigator.clipboard.readText()").startswith("# Backfill revenue_mart")

        page.goto("/?q=orders_daily")
        page.get_by_role("link", name="orders_daily").click()
        expect(page.locator("#grid .cell")).to_have_count(1096)
        page.evaluate("window.neverReloaded = true")
        cell = page.locator(f"#{page.locator('#grid .queued').first.get_attribute('id')}")
        expect(cell).to_have_class("cell success")
        assert page.evaluate("window.neverReloaded")

    url = product.wait_for_output(r"own UI is at (\S+)")[1]
    password = (product.home / "demo/admin_password").read_text()
    with Api(url, username="admin", password=password) as api:
        # Enough writes that some meet a running task's own. Airflow on SQLite would then deadlock.
        for _ in range(500):
            assert not api.call("PATCH", "/dags/orders_daily", json={"is_paused": False}, timeout=100)["is_paused"]

    output = product.log.read_text()
    assert output.count("STAGED") == 2
    assert password not in output
    children = product.descendants()
    assert product.stop() == 0
    assert not any(map(is_alive, children))
