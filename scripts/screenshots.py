"""Remakes docs/images from a fresh demo, by following the job pages' steps in Chromium.

It finds everything by the labels that those pages name, so it fails if one has changed. CONTRIBUTING.md says how to
run it.
"""

import argparse
import os
import re
import secrets
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Locator, Page, expect, sync_playwright

IMAGES = Path(__file__).parents[1] / "docs/images"
WIDTH = 1120
MARGIN = 12
PATIENCE_MS = 300_000


def save(page: Page, name: str, *, down_to: Locator) -> None:
    """Save the page from its top to the end of an element."""
    expect(down_to).to_be_visible()
    page.mouse.move(0, 0)
    page.evaluate("document.activeElement.blur(); scrollTo(0, 0)")
    box = down_to.bounding_box()
    assert box
    height = box["y"] + box["height"] + MARGIN
    page.screenshot(
        path=IMAGES / f"{name}.png", full_page=True, clip={"x": 0, "y": 0, "width": WIDTH, "height": height}
    )
    print(f"Saved {name}.png", flush=True)


def press(page: Page, label: str) -> None:
    """Press the button or follow the link with exactly this label."""
    button, link = page.get_by_role("button", name=label, exact=True), page.get_by_role("link", name=label, exact=True)
    button.or_(link).first.click()


def unfold(page: Page, label: str) -> None:
    page.locator("summary", has_text=label).click()


def fill(page: Page, values: dict[str, str]) -> None:
    for label, value in values.items():
        # The admin site's labels end in a colon.
        field = page.get_by_label(re.compile(f"^{re.escape(label)}:?$")).filter(visible=True)
        if field.evaluate("field => field.tagName") == "SELECT":
            field.select_option(label=value)
        else:
            field.fill(value)


def sign_in(page: Page, username: str, password: str) -> None:
    page.goto("/login/")
    fill(page, {"Username": username, "Password": password})
    press(page, "Sign in")
    expect(page.get_by_role("button", name="Sign out"), "The sign-in was refused").to_be_visible(timeout=30_000)


def open_dag(page: Page, dag_id: str) -> None:
    page.goto("/")
    press(page, "DAGs")
    press(page, dag_id)
    page.wait_for_url(re.compile(r"/dags/\d+/"))


def open_backfill(page: Page, dag_id: str) -> None:
    page.goto(f"/?q={dag_id}")
    page.get_by_role("link", name=dag_id).first.click()
    page.wait_for_url(re.compile(r"/backfills/\d+/"))


def wait_for_status(page: Page, status: str) -> None:
    expect(page.locator("#heading .status").first).to_have_text(status)


def overview(page: Page) -> None:
    page.goto("/")
    expect(page.get_by_text("are green although convert_currency failed")).to_be_visible()
    expect(page.get_by_role("row").filter(has_text="Critical")).to_have_count(2)
    running = page.get_by_role("row").filter(has_text="Running")
    save(page, "overview", down_to=running.nth(1))


def backfill(page: Page) -> None:
    open_backfill(page, "revenue_mart")
    expect(page.locator("#grid .cell.success")).to_have_count(12)
    expect(page.get_by_text("Airflow says in progress")).to_be_hidden()
    save(page, "backfill", down_to=page.locator(".card", has=page.locator("#matrix")))


def stuck(page: Page) -> None:
    open_backfill(page, "stock_forecast")
    save(page, "blocked", down_to=page.locator(".finding"))
    open_backfill(page, "invoices_export")
    press(page, "Repair…")
    press(page, "Make these calls")
    page.wait_for_url(lambda url: "/repair/" not in url)


def fix_wrong_data(page: Page) -> None:
    open_dag(page, "sales_daily")
    unfold(page, "Never re-run")
    fill(page, {"Task": "notify_customers", "Reason": "It mails the customers"})
    press(page, "Mark it")
    expect(page.get_by_role("button", name="Allow re-runs")).to_be_visible()
    press(page, "New backfill")
    fill(page, {"From": "2025-03-03", "To": "2025-03-23"})
    unfold(page, "Only some tasks")
    page.get_by_label("Run transform").check()
    page.get_by_label("With all that is downstream of them").check()
    unfold(page, "Other DAGs too")
    page.get_by_label("With every DAG that is built from these dates").check()
    press(page, "Preview the plan")
    expect(page.get_by_role("button", name="Launch 24 runs")).to_be_visible()
    save(page, "plan", down_to=page.locator("#summary"))
    press(page, "Launch 24 runs")
    page.locator(".strip").last.locator(".cell").last.click()
    expect(page.locator(".is-input")).to_have_count(7)
    expect(page.locator(".strip .success").nth(9)).to_be_visible()
    save(page, "chain", down_to=page.locator("#runs"))
    wait_for_status(page, "Succeeded")
    press(page, "Report")
    expect(page.get_by_role("button", name="Copy as Markdown")).to_be_visible()


def at_night(page: Page) -> None:
    open_dag(page, "search_index")
    press(page, "New backfill")
    fill(page, {"From": "2024-01-01", "To": "2024-12-31", "Max active runs": "2"})
    unfold(page, "At night, around production, or with a trial")
    fill(page, {"Try first": "3"})
    page.get_by_label("Yield to the DAG's schedule and to ordinary tasks").check()
    press(page, "Preview the plan")
    press(page, "Launch 366 runs")
    expect(page.get_by_text("It has tried its first 3 dates")).to_be_visible()
    press(page, "Change the pace")
    fill(page, {"Only in this window": "Mon-Fri 20:00-06:00, Sat-Sun Europe/Berlin"})
    press(page, "Change the pace")
    expect(page.locator("#summary")).to_contain_text("20:00-06:00")
    save(page, "trial", down_to=page.locator("#summary"))
    press(page, "Continue")
    expect(page.get_by_text("It has tried its first 3 dates")).to_be_hidden()


def fill_gaps(page: Page) -> None:
    open_dag(page, "exchange_rates")
    save(page, "gaps", down_to=page.get_by_role("group", name="March"))
    press(page, "Fill these 4 gaps")
    press(page, "Preview the plan")
    press(page, "Launch 4 runs")
    wait_for_status(page, "Succeeded")


def skip_catch_up(page: Page) -> None:
    open_dag(page, "newsletter")
    expect(page.get_by_text("Unpausing creates 30 runs")).to_be_visible()
    save(page, "catch-up", down_to=page.get_by_role("group", name="June"))
    press(page, "Mark them successful instead")
    fill(page, {"To": "2025-06-28"})
    press(page, "Preview the plan")
    press(page, "Mark 28 runs successful")
    wait_for_status(page, "Done")
    open_dag(page, "newsletter")
    expect(page.get_by_text("Unpausing creates 2 runs")).to_be_visible()


def from_ci(page: Page) -> None:
    page.goto("/")
    press(page, "Account")
    fill(page, {"What will use it": "ci", "Expires after, in days": "90"})
    fill(page, {"At most": "Operator", "Only in": "demo", "Only these DAGs": "payments_*"})
    page.evaluate("document.activeElement.blur()")
    page.locator(".card", has_text="API tokens").screenshot(path=IMAGES / "token.png")
    press(page, "Make a token")
    expect(page.get_by_text("Copy it now.")).to_be_visible()


def team(page: Page) -> None:
    def add(what: str, values: dict[str, str]) -> None:
        page.goto("/admin/")
        page.get_by_role("row").filter(has_text=what).get_by_role("link", name="Add").click()
        fill(page, values)
        press(page, "Save")
        expect(page.get_by_text("was added successfully")).to_be_visible()

    password = secrets.token_urlsafe(12)
    user = {"Username": "analyst", "Email address": "analyst@example.com", "Role": "none"}
    add("Users", user | {"Password": password, "Password confirmation": password})
    add("Teams", {"Name": "sales", "Role": "operator", "DAG tags": "sales", "Members": "analyst"})
    page.context.clear_cookies()
    sign_in(page, "analyst", password)
    press(page, "DAGs")
    expect(page.locator("tbody tr")).to_have_count(2)
    save(page, "team", down_to=page.locator("table"))
    press(page, "My alerts")
    press(page, "Subscribe")
    expect(page.locator("#subscriptions").get_by_role("button", name="Remove")).to_be_visible()


# The first two show the demo before any job has changed it. The last signs in as someone else.
STEPS: dict[str, Callable[[Page], None]] = {
    step.__name__: step
    for step in (overview, backfill, stuck, fix_wrong_data, at_night, fill_gaps, skip_catch_up, from_ci, team)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="of the demo (default %(default)s)")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS), help="default: all")
    arguments = parser.parse_args()
    password = os.environ.get("BACKFILLWATCH_ADMIN_PASSWORD")
    if not password:
        sys.exit("Put the password of the demo's user admin in BACKFILLWATCH_ADMIN_PASSWORD.")
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not chromium:
        sys.exit("Install Chromium first.")

    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(base_url=arguments.url, viewport={"width": WIDTH, "height": 800}, color_scheme="light")
        page.set_default_timeout(PATIENCE_MS)
        sign_in(page, "admin", password)
        for name, step in STEPS.items():
            if name in arguments.only:
                step(page)


if __name__ == "__main__":
    main()
