"""`up --demo` from start to stop, installed from a wheel. It brings its own Airflow, on SQLite."""

import pytest
from playwright.sync_api import expect

from scheduler.airflow.api.rest import Api
from tests.support.browser import signed_in_page
from tests.support.installing import install, wheel
from tests.support.product import is_alive
from tests.support.styles import assert_styled

pytestmark = pytest.mark.live

KINDS = ("Out of order", "Stranded runs", "State mismatch", "Orphan backfill")


def test_the_demo_shows_live_backfills_and_all_four_faults(product, tmp_path, monkeypatch):
    install(wheel(tmp_path), product, monkeypatch)
    assert_styled(product.up("--demo").signed_in(), "/admin/", "Deployments")
    with signed_in_page(product.url) as page:
        expect(page.get_by_text("Airflow is starting")).to_be_visible()
        assert product.wait_for_output("Demo: (ready|stopped short.*)", seconds=600)[1] == "ready"

        page.goto("/findings/")
        for kind in KINDS:
            expect(page.locator(".finding", has_text=f"{kind} · finding")).to_have_count(1, timeout=180_000)
        expect(page.get_by_text("21 January started ahead of 1-20 January")).to_be_visible()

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
