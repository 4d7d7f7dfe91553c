"""Signing in: by password, or through an OpenID Connect provider."""

import logging
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.contrib import auth
from django.contrib.auth.views import LoginView
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET

from backfills.errors import NotAllowed
from dashboard.auth import identities
from dashboard.config.sso import Provider
from dashboard.views.requests import own_url

logger = logging.getLogger(__name__)

# Groups are read only at a sign-in, so it is not left to last for weeks.
SESSION_LASTS = timedelta(hours=12)
TIMEOUT_SECONDS = 10
_NEXT = "after_sign_in"


def _ways() -> dict[str, bool]:
    return {
        "has_provider": settings.BACKFILLWATCH_OIDC is not None,
        "has_passwords": settings.BACKFILLWATCH_LOCAL_SIGN_IN,
    }


class Login(LoginView):
    template_name = "login.html"

    def get_context_data(self, **given: Any) -> dict[str, Any]:
        return super().get_context_data(**given) | _ways()


def _provider() -> Provider:
    if settings.BACKFILLWATCH_OIDC is None:
        raise Http404
    provider: Provider = settings.BACKFILLWATCH_OIDC
    return provider


def _client(provider: Provider) -> Any:
    from authlib.integrations.django_client import OAuth  # Only an installation that has a provider needs it.

    return OAuth().register(
        "provider",
        client_id=provider.client_id,
        client_secret=provider.client_secret or None,
        server_metadata_url=f"{provider.issuer}/.well-known/openid-configuration",
        client_kwargs={"scope": provider.scopes, "code_challenge_method": "S256", "default_timeout": TIMEOUT_SECONDS},
    )


@never_cache
@require_GET
def start(request: HttpRequest) -> HttpResponse:
    client, path = _client(_provider()), reverse("sso_return")
    request.session[_NEXT] = own_url(request, request.GET.get("next", ""))
    address = f"{settings.BACKFILLWATCH_URL}{path}" if settings.BACKFILLWATCH_URL else request.build_absolute_uri(path)
    try:
        response: HttpResponse = client.authorize_redirect(request, address)
    except Exception as error:
        return _failed(request, error)
    return response


@never_cache
@require_GET
def finish(request: HttpRequest) -> HttpResponse:
    provider = _provider()
    try:
        claims = _claims(request, provider)
    except Exception as error:
        return _failed(request, error)
    try:
        user = identities.user_for(provider, claims)
    except NotAllowed as error:
        return _page(request, str(error), 403)
    target = request.session.pop(_NEXT, "/")
    auth.login(request, user, backend="dashboard.roles.RoleBackend")
    request.session.set_expiry(SESSION_LASTS)
    return redirect(target)


def _claims(request: HttpRequest, provider: Provider) -> dict[str, Any]:
    """Those of the verified ID token. Some providers give the groups only when asked for the user's details."""
    client = _client(provider)
    token = client.authorize_access_token(request)
    claims = dict(token["userinfo"])
    if identities.groups_in(claims, provider.groups_claim) is None and "userinfo_endpoint" in client.server_metadata:
        details = client.userinfo(token=token)
        claims = {**details, **claims} if details.get("sub") == claims["sub"] else claims
    return claims


def _failed(request: HttpRequest, error: Exception) -> HttpResponse:
    """The provider is a stranger's server, so any failure may come of it. No text from the address is shown."""
    code = getattr(error, "error", None)
    logger.warning("Single sign-on failed: %r", error)
    if code == "access_denied":
        return _page(request, "The provider did not let you in.", 403)
    if code == "mismatching_state":
        return _page(request, "That sign-in was begun in another browser, or too long ago. Start again.", 400)
    if code == "invalid_client":
        return _page(request, "The provider refuses backfillwatch's client id or secret. Tell an admin.", 502)
    cause = "cannot be reached" if isinstance(error, OSError) else "gave an answer that cannot be used"
    return _page(request, f"The sign-in provider {cause}. The web server's log has more.", 502)


def _page(request: HttpRequest, problem: str, status: int) -> HttpResponse:
    context = {"problem": problem, "has_provider": True, "next": request.session.get(_NEXT, "")}
    return render(request, "login.html", context | {"may_use_password": _ways()["has_passwords"]}, status=status)
