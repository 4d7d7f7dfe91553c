"""Every page in a real browser: axe finds nothing serious, light or dark, and a phone need not scroll sideways.

Set TEST_SCREENSHOTS to a folder to get a picture of each.
"""

import os
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from axe_playwright_python.base import AXE_SCRIPT
from django.contrib.auth.tokens import default_token_generator
from django.db import connection
from django.urls import resolve
from django.utils import timezone
from django.utils.http import urlsafe_base64_encode

from backfills.alerts.recipients import unsubscribe_token
from backfills.linking import links
from backfills.models import Action, Chain, Deployment, Finding, Mail, Need, Silence
from dashboard.auth import access
from dashboard.runtime import liveness
from dashboard.views import dags
from scheduler.loops.notify.channels.email import message_of
from tests.support.airflow_database import AirflowDatabase
from tests.support.alerting import find, post_office, subscribe
from tests.support.browser import browser_page, sign_in
from tests.support.fake_airflow import day
from tests.support.mirroring import Watched
from tests.support.people import make_user

pytestmark = pytest.mark.servers

NOT_PAGES = """healthz readyz loops dag_details export api:openapi-json api:api-root logout launch answer acknowledge
    revoke_token remove_subscription test_mail end_silence unacknowledge acknowledge_storm unacknowledge_storm
    dag_names report_file dismiss undismiss answers never_rerun allow_rerun link rebuild chain_report_file
    activity_file sso sso_return"""
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 700}
# This one is slow, and never serious.
ALL_RULES = {"rules": {"region": {"enabled": False}}}
# Those that a theme or a width can break.
RULES_OF_LOOKS = {"runOnly": ["color-contrast", "link-in-text-block", "scrollable-region-focusable", "link-name"]}
FAULTS = """async (options) => {
    // A change of theme reaches scripts with the next frame, and fades some colours.
    await new Promise(requestAnimationFrame);
    for (let fades; (fades = document.getAnimations().filter((each) => each instanceof CSSTransition)).length; ) {
        fades.forEach((fade) => fade.finish());
    }
    const faults = (await axe.run({resultTypes: ["violations"], preload: false, ...options})).violations
        .filter((rule) => ["serious", "critical"].includes(rule.impact))
        .flatMap((rule) => rule.nodes.slice(0, 5).map((node) => `${rule.id}, ${node.target}: ${node.failureSummary}`));
    const {scrollWidth, clientWidth} = document.documentElement;
    if (scrollWidth > clientWidth) faults.push(`scrolls ${scrollWidth - clientWidth} px sideways`);
    // A cell's class is a state's name, which another rule may happen to match.
    const lost = [...document.querySelectorAll(".cell")].find((cell) => cell.offsetWidth < 8);
    return lost ? [...faults, `${lost.className} cannot be seen`] : faults;
}"""


class Tour:
    def __init__(self, page):
        self.page, self.routes, self.faults = page, set(), []
        # A hidden page does not poll, so it cannot change while axe reads it.
        page.add_init_script('Object.defineProperty(document, "hidden", {value: true})')

    def visit(self, name, url, status=200):
        assert self.page.goto(url).status == status, url
        self.check(name, is_its_route=status == 200)

    def press(self, name, button):
        with self.page.expect_navigation():
            self.page.get_by_role("button", name=button).click()
        self.check(name)

    def check(self, name, is_its_route=True):
        page = self.page
        if is_its_route:
            match = resolve(urlsplit(page.url).path)
            self.routes.add(access.ADMIN_SITE if match.namespace == "admin" else match.view_name)
        page.evaluate(AXE_SCRIPT)
        if folder := os.environ.get("TEST_SCREENSHOTS"):
            for look, scheme, size in (
                ("phone", "light", PHONE),
                ("dark", "dark", DESKTOP),
                ("light", "light", DESKTOP),
            ):
                self._show(scheme, size)
                page.screenshot(path=Path(folder, f"{name}-{look}.png"), full_page=True, animations="disabled")
        self.faults += [f"{name}, light: {fault}" for fault in page.evaluate(FAULTS, ALL_RULES)]
        self._show("dark", PHONE)
        self.faults += [f"{name}, dark phone: {fault}" for fault in page.evaluate(FAULTS, RULES_OF_LOOKS)]
        self._show("light", DESKTOP)

    def _show(self, scheme, size):
        self.page.emulate_media(color_scheme=scheme)
        self.page.set_viewport_size(size)


@pytest.fixture
def pages(transactional_db, fake, tmp_path):
    """Addresses by name, over a real Airflow's history and backfills of our own."""
    admin = make_user("admin")
    subscribe("", user=admin)
    subscribe("gone@example.com", user=admin, dag_pattern="orders_*")
    history = Watched(AirflowDatabase(f"sqlite:///{tmp_path / 'history.db'}").load("af332_2_open"), "analytics")
    history.sync()
    Deployment.objects.filter(name="analytics").update(api_url="http://127.0.0.1:1")

    fake.failing = [day(2), day(4), day(33)]
    native = fake.run_to(fake.launch(note="Reload after the tax fix"), "failed")
    plan = fake.plan(to_date="2025-03-20", max_active_runs="1")
    dates = {"from_date": "2025-02-01", "to_date": "2025-02-28"}
    ordered = fake.run_to(fake.launch(mode="ordered", max_active_runs="1", **dates), "stopped")
    error = "FileNotFoundError: s3://warehouse/raw/orders/region=europe/part-00000.snappy.parquet does not exist"
    for run in fake.deployment.dags.get().runs.filter(state="failed"):
        run.tries.create(task_id="load_orders", try_number=1, state="failed", is_current=True, error=error)
    Deployment.objects.filter(name="production").update(history_starts_at=day(90))
    asking = fake.control(ordered, "retry")
    native.dag.never_rerun.create(task_id="notify", reason="It mails the customers", created_by="admin")
    Action.objects.filter(pk=asking.pk).update(state="asking", message="Airflow did not answer. Keep trying?")
    Silence.objects.create(
        dag_pattern="stock_*", reason="Upgrade", created_by="admin", expires_at=timezone.now() + timedelta(hours=4)
    )
    with post_office() as post:
        post.server.refusals = {"gone@example.com": "550 No such user"}
        post.run(minutes=1)

    for number in range(12):
        find(native, "A state mismatch failed task load", "state_mismatch", key=str(number))

    chain = Chain.objects.create(deployment=fake.deployment, root=ordered, status="stopped")
    chain.backfills.set([ordered])
    need = Need.objects.create(waiter=ordered.runs.get(ordinal=3), input=ordered.runs.get(ordinal=2))
    fake.deployment.dags.create(name="staging")
    links.declare(fake.deployment, "staging", "orders", "1d", user="admin")

    retried = history.backfill("retry")
    jumped = Finding.objects.filter(kind="out_of_order").worst_first().first()
    stranded = Finding.objects.filter(kind="stranded_runs").worst_first().first()
    return {
        "overview": "/",
        "native": f"/backfills/{native.pk}/?run=2",
        "ordered": f"/backfills/{ordered.pk}/?run=2&pick=2",
        "out-of-order": f"/backfills/{jumped.backfill_id}/",
        "task": f"/backfills/{retried.pk}/?run=3&task={retried.dag.definition.tasks[0]['task_id']}",
        "report": f"/backfills/{native.pk}/report/",
        "findings": "/findings/?severity=critical",
        "dags": "/dags/?q=orders",
        "calendar": f"/dags/{native.dag_id}/?year=2025",
        "plan": f"/plans/{plan.pk}/",
        "cancel": f"/backfills/{ordered.pk}/cancel/",
        "pace": f"/backfills/{ordered.pk}/set_pace/",
        "chain": f"/chains/{chain.pk}/?date={need.waiter_id}",
        "chain-retry": f"/chains/{chain.pk}/retry/",
        "chain-report": f"/chains/{chain.pk}/report/",
        "repair": f"/findings/{stranded.pk}/repair/",
        "activity": "/activity/",
        "action": f"/activity/{asking.pk}/",
        "deployments": "/deployments/",
        "connect": "/deployments/new/",
        "edit-deployment": f"/deployments/{fake.deployment.pk}/",
        "remove-deployment": f"/deployments/{fake.deployment.pk}/remove/",
        "alerts": "/alerts/",
        "outbox": "/alerts/mail/",
        "mail": f"/alerts/mail/{Mail.objects.filter(state='failed').first().pk}/",
        "silence": "/alerts/silences/new/",
        "preferences": "/preferences/",
        "password": "/account/password/",
        "admin": "/admin/",
        "admin-list": "/admin/backfills/finding/?q=orders",
        "admin-record": f"/admin/backfills/finding/{jumped.pk}/change/",
        "admin-user": f"/admin/auth/user/{admin.pk}/change/",
        "admin-team": "/admin/backfills/team/add/",
        "admin-silence": "/admin/backfills/silence/add/",
        "admin-delete": f"/admin/backfills/silence/{Silence.objects.get().pk}/delete/",
        "account": "/account/",
    }


def signed_out_pages(tour, settings):
    user, page = make_user("viewer"), tour.page
    tour.visit("no-reset", "/reset/")
    settings.EMAIL_HOST = "127.0.0.1"
    tour.visit("reset", "/reset/")
    tour.visit("reset-sent", "/reset/sent/")
    link = f"/reset/{urlsafe_base64_encode(str(user.pk).encode())}/{default_token_generator.make_token(user)}/"
    tour.visit("new-password", link)
    tour.visit("unsubscribe", f"/alerts/unsubscribe/{unsubscribe_token('ada@example.com')}/")
    page.goto("/login/")
    page.get_by_label("Username").fill("nobody")
    page.get_by_label("Password").fill("wrong")
    tour.press("login", "Sign in")
    page.goto("/api/v1/docs")
    page.locator('.opblock-get [data-path="/api/v1/backfills"]').click()
    for button in ("Try it out", "Execute"):
        page.locator("button", has_text=button).click()
    page.locator(".live-responses-table").wait_for()
    tour.check("api-docs")
    page.goto("about:blank")
    digest = Mail.objects.filter(thread="").first()
    page.set_content(message_of(digest).alternatives[0].content)
    tour.check("html-mail", is_its_route=False)


def pages_of_trouble(tour, monkeypatch):
    page = tour.page
    page.goto("/backfills/new/?mode=ordered&dag=orders&tasks=load&from_date=05/06/2026&to_date=2026-07-01&conf={")
    tour.press("new-backfill", "Preview the plan")
    tour.visit("404", "/nowhere/", 404)
    monkeypatch.setattr(dags, "live_page", lambda *given: 1 / 0)
    tour.visit("500", "/dags/", 500)
    monkeypatch.setitem(access.RULES, "dags", None)
    tour.visit("403", "/dags/", 403)
    Deployment.objects.update(error="The connection was refused.")
    liveness.note("tick", timezone.now() - timedelta(minutes=5))
    tour.visit("outage", "/?q=orders")
    page.context.clear_cookies(name="backfillwatch_csrf")
    tour.press("expired-form", "Sign out")


def test_every_page(live_server, pages, settings, monkeypatch):
    # Playwright runs an event loop in this thread, which Django takes for async code and gives a new connection.
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
    liveness.note("tick", timezone.now() + timedelta(hours=1))
    Deployment.objects.update(mirrored_at=timezone.now() + timedelta(hours=1))
    with browser_page(live_server.url) as page, closing(connection):
        tour = Tour(page)
        signed_out_pages(tour, settings)
        sign_in(page)
        for name, url in pages.items():
            tour.visit(name, url)
        page.get_by_label("What will use it").fill("Prometheus")
        tour.press("new-token", "Make a token")
        with monkeypatch.context() as patch:
            pages_of_trouble(tour, patch)

    assert not tour.faults, "\n".join(tour.faults)
    for_browsers = {route for route, rule in access.RULES.items() if not rule.by_token}
    assert for_browsers - set(NOT_PAGES.split()) - tour.routes == set()
