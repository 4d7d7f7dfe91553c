"""Who may use which route, for pages and API alike. A route that is not listed here is refused to everyone."""

from http import HTTPStatus
from typing import Any, NamedTuple

from django.contrib.auth.models import AnonymousUser
from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils.deprecation import MiddlewareMixin

from backfills.models import Deployment
from dashboard.api.errors import error_response
from dashboard.models import ApiToken
from dashboard.roles import Role, role_of
from dashboard.views.requests import is_htmx, own_url


class Rule(NamedTuple):
    role: Role
    by_token: bool
    """Such a route ignores cookies, so it needs no CSRF check. Every other route ignores tokens."""


def _rules(role: Role, *names: str, by_token: bool = False) -> dict[str, Rule]:
    return dict.fromkeys(names, Rule(role, by_token))


def _api(role: Role, *names: str) -> dict[str, Rule]:
    return _rules(role, *(f"api:{name}" for name in names), by_token=True)


ADMIN_SITE = "admin:index"
RULES = {
    **_rules(Role.ANYONE, "login", "healthz", "readyz", "api:openapi-json", "api:openapi-view", "api:api-root"),
    **_rules(Role.ANYONE, "password_reset", "password_reset_done", "password_reset_confirm", "unsubscribe"),
    **_rules(Role.SIGNED_IN, "logout", "preferences", "loops", "account", "password_change", "revoke_token"),
    **_rules(Role.VIEWER, "overview", "backfill", "findings", "dags", "dag", "deployments"),
    **_rules(Role.VIEWER, "activity", "action", "plan", "export", "report", "report_file", "new_token"),
    **_rules(Role.VIEWER, "alerts", "remove_subscription", "test_mail", "mails", "mail"),
    **_rules(Role.VIEWER, "chain", "chain_report", "chain_report_file"),
    **_rules(Role.OPERATOR, "chain_control", "link", "rebuild"),
    **_rules(Role.OPERATOR, "new_silence", "end_silence", "dismiss", "undismiss", "never_rerun", "allow_rerun"),
    **_rules(Role.OPERATOR, "new_backfill", "dag_details", "dag_names", "answers"),
    **_rules(Role.OPERATOR, "launch", "control", "answer", "repair"),
    **_rules(Role.OPERATOR, "acknowledge", "unacknowledge", "acknowledge_storm", "unacknowledge_storm"),
    **_rules(Role.ADMIN, "connect", "edit_deployment", "remove_deployment", ADMIN_SITE),
    **_rules(Role.VIEWER, "metrics", by_token=True),
    **_api(Role.VIEWER, "me", "deployments", "deployment", "backfills", "backfill", "runs", "tasks", "report"),
    **_api(Role.VIEWER, "findings", "finding", "plan", "plan_runs", "actions", "action", "marks"),
    **_api(Role.OPERATOR, "plans", "launch", "answer", "acknowledge", "unacknowledge", "repair", "mark_task", "mark"),
    **_api(Role.OPERATOR, "pause", "resume", "cancel", "retry", "skip", "set_cap", "set_stop_rule"),
    **_api(Role.VIEWER, "chains", "chain", "chain_report", "links"),
    **_api(Role.OPERATOR, "pause_chain", "resume_chain", "cancel_chain", "skip_chain", "retry_chain"),
    **_api(Role.OPERATOR, "continue", "set_pace", "continue_chain", "pace_chain"),
    **_api(Role.OPERATOR, "declare_link", "switch_off_link", "reset_link", "plan_rebuild"),
}


def may_use(user: object, route: str) -> bool:
    """Whether the user's role allows a route. For pages, which offer only what will be allowed."""
    return role_of(user) >= RULES[route].role


class AccessMiddleware(MiddlewareMixin):
    def process_view(self, request: HttpRequest, *view: Any) -> HttpResponse | None:
        match = request.resolver_match
        assert match
        route = ADMIN_SITE if match.namespace == "admin" else match.view_name
        rule = RULES.get(route)
        if rule is None:
            return _refuse_page(request, "Nobody has been given access to this address.")
        if rule.role == Role.ANYONE:
            return None
        if rule.by_token:
            scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
            owner = ApiToken.owner_of(secret.strip()) if scheme.lower() == "bearer" else None
            request.user = owner or AnonymousUser()
        role = role_of(request.user)
        if role >= rule.role:
            return None
        if role == Role.ANYONE:
            return _ask_for_token() if rule.by_token else _ask_to_sign_in(request)
        reason = f"This needs the {rule.role.label} role, and yours is {role.label}. An admin can change that."
        if rule.by_token:
            return error_response(HTTPStatus.FORBIDDEN, reason)
        if route == "connect" and request.method == "GET" and not Deployment.objects.exists():
            # An empty dashboard sends everyone to the form. This page says why it is empty.
            return redirect("deployments")
        return _refuse_page(request, reason)


def _ask_for_token() -> HttpResponse:
    message = "Send a valid token as 'Authorization: Bearer TOKEN'. Make one on the Account page."
    response = error_response(HTTPStatus.UNAUTHORIZED, message)
    response["WWW-Authenticate"] = "Bearer"
    return response


def _ask_to_sign_in(request: HttpRequest) -> HttpResponse:
    # A redirect would put the login form inside the page. The page says "signed out" instead.
    if is_htmx(request):
        return HttpResponse(status=401)
    if request.method == "POST" and (form_page := request.headers.get("Referer")):
        # Where a form is sent to may have no page of its own.
        return redirect_to_login(own_url(request, form_page))
    return redirect_to_login(request.get_full_path())


def _refuse_page(request: HttpRequest, reason: str) -> HttpResponse:
    return render(request, "403.html", {"reason": reason}, status=403)
