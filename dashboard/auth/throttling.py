"""Tells django-axes who is trying to sign in, and when to forget their failures."""

from ipaddress import ip_address
from typing import Any

from axes.utils import reset
from django.conf import settings
from django.http import HttpRequest


def client_address(request: HttpRequest) -> str | None:
    """The address that a request came from.

    Only the entries that our own proxies added to X-Forwarded-For can be believed.
    """
    hops = [*request.headers.get("X-Forwarded-For", "").split(","), request.META.get("REMOTE_ADDR", "")]
    for hop in (hops[-1 - settings.BACKFILLWATCH_PROXIES :][0], hops[-1]):
        try:
            return str(ip_address(hop.strip().partition("%")[0]))
        except ValueError:
            continue
    return None


def username(request: HttpRequest, credentials: dict[str, Any] | None) -> str:
    """The name that is being tried. Cut to fit its column. No real name is that long."""
    return str((credentials or {}).get("username") or request.POST.get("username", ""))[:200]


def unlock_on_new_password(instance: Any, created: bool, **signal: Any) -> None:
    """Lift a user's sign-in lock when their password is set.

    Receives a user's post_save. Django keeps a password that was just set in `_password` until the save is over.
    """
    if created or instance._password is not None:
        reset(username=instance.get_username())
