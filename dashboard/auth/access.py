"""Who may use which route, for pages and API alike. A route that is not listed here is refused to everyone."""

from collections.abc import Callable
from dataclasses import replace
from http import HTTPStatus
from typing import Any, NamedTuple

from django.contrib.auth.models import AnonymousUser, User
from django.contrib.auth.views import redirect_to_login
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from backfills import hiding, wording
from backfills.models import Deployment
from backfills.rights import rights_of
from dashboard.api.errors import Detail, error_response
from dashboard.auth import subjects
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
_ROLE_HERE = "_role_here"
RULES = {
    **_rules(Role.ANYONE, "login", "healthz", "readyz", "api:openapi-json", "api:openapi-view", "api:api-root"),
    **_rules(Role.ANYONE, "sso", "sso_return"),
    **_rules(Role.ANYONE, "password_reset", "password_reset_done", "password_reset_confirm", "unsubscribe"),
    **_rules(Role.SIGNED_IN, "logout", "preferences", "loops", "account", "password_change", "revoke_token"),
    **_rules(Role.VIEWER, "overview", "backfill", "findings", "dags", "dag", "deployments"),
    **_rules(
        Role.VIEWER, "activity", "activity_file", "action", "plan", "export", "report", "report_file", "new_token"
    ),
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
    **_api(Role.VIEWER, "progress", "chain_progress", "report_text", "chain_report_text", "subscriptions", "silences"),
    **_api(Role.OPERATOR, "typed_plan", "plan_preview"),
    **_api(Role.OPERATOR, "subscribe", "subscription", "add_silence", "silence"),
    **_api(Role.ADMIN, "connect", "remove_deployment", "teams", "team"),
}


def may_use(user: object, route: str) -> bool:
    """Whether the user's role allows a route. For pages, which offer only what will be allowed.

    On the page of one thing, it is their role on that thing.
    """
    return role_here(user) >= RULES[route].role


def role_here(user: object) -> Role:
    return min(role_of(user), getattr(user, _ROLE_HERE, Role.ADMIN))


class AccessMiddleware:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        with hiding.screened_for(()):
            return self.get_response(request)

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
            request.user = _caller(request) or AnonymousUser()
        rights = rights_of(request.user)
        if rights.role >= rule.role:
            hiding.screen_from_now(rights)
            is_scoped = rule.role >= Role.VIEWER and not rights.holds_everywhere(min(rights.role, Role.OPERATOR))
            return _check_subject(request, route, rule, match.kwargs) if is_scoped and match.kwargs else None
        if rights.role == Role.ANYONE:
            return _ask_for_token(request) if rule.by_token else _ask_to_sign_in(request)
        reason = f"This needs the {rule.role.label} role, and yours is {rights.role.label}."
        if rights.role < replace(rights, ceiling=Role.ADMIN, within=None).role:
            return _refuse(request, rule, f"{reason} This token is held to less than its user may do.")
        if route == "connect" and request.method == "GET" and not Deployment.objects.exists():
            # An empty dashboard sends everyone to the form. This page says why it is empty.
            return redirect("deployments")
        return _refuse(request, rule, f"{reason} An admin can change that.")


def _check_subject(request: HttpRequest, route: str, rule: Rule, arguments: dict[str, Any]) -> HttpResponse | None:
    """Holds someone whose role is not the same everywhere to the thing that the address names."""
    if route in subjects.CHECKED_BY_THEIR_VIEWS:
        return None
    if route not in subjects.MODELS:
        return _refuse(request, rule, "Nobody has said which DAGs this address concerns.")
    rows, noun, name = subjects.named(route, arguments)
    if not rows.visible_to(request.user).exists():
        if rule.by_token:
            return error_response(HTTPStatus.NOT_FOUND, f"There is no {noun} {name!r}.")
        raise Http404
    if rows.operable_by(request.user).exists():
        return None
    setattr(request.user, _ROLE_HERE, Role.VIEWER)
    if rule.role < Role.OPERATOR or route in subjects.ONLY_SHOWN:
        return None
    return _refuse(request, rule, f"This needs the operator role on every DAG that this {noun} concerns.")


def _secret(request: HttpRequest) -> str:
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def _caller(request: HttpRequest) -> User | None:
    return ApiToken.owner_of(secret) if (secret := _secret(request)) else None


def _ask_for_token(request: HttpRequest) -> HttpResponse:
    message = "Send a valid token as 'Authorization: Bearer TOKEN'. Make one on the Account page."
    response = error_response(HTTPStatus.UNAUTHORIZED, message)
    if (token := ApiToken.having(_secret(request))) and token.expires_at:
        message = f"This token expired at {wording.moment(token.expires_at)}. Make another on the Account page."
        response = error_response(
            HTTPStatus.UNAUTHORIZED, message, [Detail(field="token", code="expired", message=message)]
        )
    response["WWW-Authenticate"] = "Bearer"
    return response


def _refuse(request: HttpRequest, rule: Rule, reason: str) -> HttpResponse:
    return error_response(HTTPStatus.FORBIDDEN, reason) if rule.by_token else _refuse_page(request, reason)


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
