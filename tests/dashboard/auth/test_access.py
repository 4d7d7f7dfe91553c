"""Roles. What each route needs is written out again here, so that a slip in the real table shows."""

import re
from urllib.parse import urlsplit

import pytest
from django.contrib.auth.models import Group
from django.test import Client
from django.urls import URLResolver, get_resolver, resolve, reverse

from backfills.models import Action, Dag, Deployment, Finding, Plan
from dashboard.auth import access
from tests.support.fake_airflow import day
from tests.support.pages import page, words
from tests.support.people import ApiClient, make_user

LADDER = ["anonymous", "none", "viewer", "operator", "admin"]
NEEDS = {
    "anonymous": """login healthz readyz unsubscribe password_reset password_reset_done password_reset_confirm
        api:openapi-json api:openapi-view api:api-root sso sso_return""",
    "none": "logout preferences loops account password_change revoke_token",
    "viewer": """overview backfill findings dags dag deployments activity action plan new_token metrics
        alerts remove_subscription test_mail mails mail export report report_file api:tasks api:report
        api:me api:deployments api:deployment api:backfills api:backfill api:runs api:findings api:finding
        api:plan api:plan_runs api:actions api:action api:marks
        chain chain_report chain_report_file api:chains api:chain api:chain_report api:links activity_file
        api:progress api:chain_progress api:report_text api:chain_report_text api:subscriptions api:silences""",
    "operator": """new_backfill dag_details launch control answer repair new_silence end_silence
        acknowledge unacknowledge acknowledge_storm unacknowledge_storm dag_names dismiss undismiss
        answers never_rerun allow_rerun api:mark_task api:mark
        api:plans api:launch api:answer api:acknowledge api:unacknowledge api:repair
        chain_control link rebuild api:declare_link api:switch_off_link api:reset_link api:plan_rebuild
        api:continue api:set_pace api:continue_chain api:pace_chain
        api:pause_chain api:resume_chain api:cancel_chain api:skip_chain api:retry_chain
        api:pause api:resume api:cancel api:retry api:skip api:set_cap api:set_stop_rule
        api:typed_plan api:plan_preview api:subscribe api:subscription api:add_silence api:silence""",
    "admin": "connect edit_deployment remove_deployment api:connect api:remove_deployment api:teams api:team",
}


def needed(route):
    if route.startswith("admin:"):
        return "admin"
    (role,) = (role for role, routes in NEEDS.items() if route in routes.split())
    return role


def every_route(patterns=None, prefix="/"):
    """Names and addresses. The ids in them name nothing, so nothing is changed."""
    for each in get_resolver().url_patterns if patterns is None else patterns:
        url = prefix + re.sub(
            r"\(\?P<app_label>(\w+).*?\)|\(\?P<.*?\)|<.*?>", lambda m: m[1] or "999", str(each.pattern)
        )
        url = url.strip("$").replace("^", "")
        if isinstance(each, URLResolver):
            yield from every_route(each.url_patterns, url)
        else:
            yield resolve(url).view_name, url


def is_refused(response):
    if response.status_code == 302:
        return response["Location"].startswith("/login/?next=")
    return response.status_code == 401 or (response.status_code == 403 and b"role, and yours" in response.content)


@pytest.mark.parametrize("role", LADDER)
def test_every_route_for_every_role(role, fake):
    user = None if role == "anonymous" else make_user(role)
    browser, script = Client(), ApiClient(user).client if user else Client()
    routes, wrong = list(every_route()), []
    for route, url in routes:
        client = script if route.startswith("api:") or route == "metrics" else browser
        # The admin site has most of the routes, and one rule for them all.
        for method in ("post",) if route.startswith("admin:") else ("get", "post"):
            if user and "_auth_user_id" not in browser.session:
                browser.force_login(user)
            response = getattr(client, method)(url)
            if is_refused(response) != (LADDER.index(role) < LADDER.index(needed(route))):
                wrong.append((method, url, response.status_code))

    assert wrong == []
    assert {route for route, _ in routes if not route.startswith("admin:")} == set(access.RULES) - {"admin:index"}


def test_no_call_that_a_viewer_may_make_changes_anything(client):
    for path, operations in client.get("/api/v1/openapi.json").json()["paths"].items():
        route = resolve(re.sub("{.*?}", "1", path)).view_name
        assert list(operations) == ["get"] or needed(route) in ("operator", "admin")


def test_a_route_that_is_not_listed_is_refused_even_to_a_superuser(admin_client, monkeypatch):
    monkeypatch.delitem(access.RULES, "dags")
    assert admin_client.get("/dags/").status_code == 403


def test_a_change_of_role_holds_from_the_next_request(client_as, api, fake):
    browser, user = client_as("operator"), make_user("operator")
    user.groups.set([Group.objects.get(name="viewer"), Group.objects.create(name="finance")])
    assert "needs the operator role, and yours is viewer" in api.post("/plans", expect=403)["message"]
    assert browser.get("/backfills/new/").status_code == 403

    user.is_active = False
    user.save()
    api.get("/me", expect=401)
    assert browser.get("/").status_code == 302


def test_the_staff_flag_gives_nothing(client_as):
    user = make_user("operator")
    user.is_staff = True
    user.save()
    assert client_as("operator").get("/admin/").status_code == 403


def test_cookies_do_not_open_the_api_nor_tokens_the_pages(admin_client, api):
    assert admin_client.get("/api/v1/me").status_code == admin_client.get("/metrics").status_code == 401
    assert api.client.get("/findings/").status_code == 302


def test_a_form_without_its_csrf_token_changes_nothing(restore):
    finding = restore("af332_2_open").backfill("cancel_clear").findings.get()
    client = Client(enforce_csrf_checks=True)
    client.force_login(make_user("operator"))

    assert client.post(reverse("acknowledge", args=[finding.pk])).status_code == 403
    assert Finding.objects.get(pk=finding.pk).acknowledged_at is None


def test_a_viewer_of_an_empty_dashboard_is_told_why(client_as):
    assert "An admin can connect one" in words(client_as("viewer").get("/", follow=True).content.decode())


def test_only_an_operator_is_offered_a_repair(client_as, restore):
    restore("af332_2_open")
    Deployment.objects.update(api_url="http://127.0.0.1:1")
    assert ["/repair/" in page(client_as(role), "/findings/") for role in ("viewer", "operator")] == [False, True]


def test_pages_offer_only_what_the_role_may_use(client_as, fake):
    fake.failing = [day(2)]
    backfill = fake.run_to(fake.launch(mode="ordered", max_active_runs="1"), "stopped")
    Action.objects.update(state="asking", finished_at=None)
    plan = fake.plan(from_date="2025-02-01", to_date="2025-02-03", mode="mark_success")
    Plan.objects.filter(pk=plan.pk).update(state="ready")
    Deployment.objects.update(error="It is down.")
    urls = ["/", "/findings/", "/activity/", "/deployments/", "/alerts/", "/account/", f"/plans/{plan.pk}/"]
    urls += [f"/backfills/{backfill.pk}/?run=2", f"/dags/{Dag.objects.get().pk}/"]

    def offered(role):
        client = client_as(role)
        html = "".join(page(client, url) for url in urls)
        # The calendar's form holds no button or day that a viewer can use.
        html = re.sub(r'<form id="coverage"[^>]*>', "", html)
        links = re.findall(r'(?:href|action)="(/(?!static)[^"]*)"', html)
        return {resolve(urlsplit(link).path).view_name for link in links}

    viewer, operator, admin = map(offered, ("viewer", "operator", "admin"))

    assert {needed(route) for route in viewer} <= {"anonymous", "none", "viewer"}
    assert operator - viewer >= {"new_backfill", "launch", "control", "answer", "acknowledge"}
    assert admin - operator == {"connect", "edit_deployment", "admin:index"}
