"""The real processes and a real browser: the content security policy breaks nothing, and dead loops show."""

import os
import signal
from contextlib import closing
from sqlite3 import connect

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import signed_in_page
from tests.support.waiting import wait_for

pytestmark = pytest.mark.servers

PAGES = """/ /backfills/1/?run=1 /dags/1/ /backfills/new/ /alerts/ /account/password/ /admin/ /admin/auth/user/add/
    /admin/auth/user/1/change/ /admin/backfills/deployment/ /admin/backfills/finding/1/change/"""


def test_pages_docs_and_the_banner_work_under_the_policy(product, airflow_db):
    product.succeed("connect", "production", "--database", airflow_db.load("af332_2_open").url)
    product.succeed("sync")
    product.up()
    wait_for("the first tick", lambda: httpx.get(f"{product.url}/readyz").status_code == 200)
    with signed_in_page(product.url) as page:
        complaints = []
        page.on("console", lambda line: line.type == "error" and complaints.append((page.url, line.text)))
        for url in PAGES.split():
            assert page.goto(url).ok

        page.goto("/account/")
        page.get_by_label("What will use it").fill("docs")
        page.get_by_role("button", name="Make a token").click()
        secret = page.locator("#secret").inner_text()
        page.goto("/api/v1/docs")
        page.get_by_role("button", name="Authorize").first.click()
        page.locator(".modal-ux input").fill(secret)
        page.locator(".modal-ux .authorize").click()
        page.locator(".modal-ux .btn-done").click()
        page.get_by_text("Whose token this is").click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text('"role": "admin"')
        assert complaints == []

        page.goto("/account/")
        (beat,) = (pid for pid, command in product.descendants().items() if command.endswith(" beat"))
        os.kill(beat, signal.SIGSTOP)
        try:
            wait_for("the banner", lambda: shows_banner_once_time_has_passed(product, page))
        finally:
            os.kill(beat, signal.SIGCONT)
        expect(page.get_by_text("The loops have stopped")).to_be_hidden()


def shows_banner_once_time_has_passed(product, page):
    with closing(connect(product.home / "backfillwatch.sqlite3", timeout=20)) as database, database:
        database.execute("UPDATE dashboard_pulse SET at = datetime('now', '-5 minutes')")
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    return page.get_by_text("The loops have stopped").is_visible()
