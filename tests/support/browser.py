from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.product import PASSWORD
from tests.support.servers import program

expect.set_options(timeout=60_000)


@contextmanager
def browser_page(url):
    """A Chromium tab. A script error on any page fails the test."""
    with sync_playwright() as playwright:
        chromium = program("chromium", "chromium-browser", "google-chrome")
        page = playwright.chromium.launch(executable_path=chromium).new_context(base_url=url).new_page()
        page.set_default_timeout(120_000)
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []


def sign_in(page):
    page.goto("/login/")
    page.get_by_label("Username").fill("admin")
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button", name="Sign in").click()
    page.get_by_role("button", name="Sign out").wait_for()


@contextmanager
def signed_in_page(url):
    with browser_page(url) as page:
        sign_in(page)
        yield page
