"""The settings of single sign-on, from the environment."""

import os
from dataclasses import dataclass, field
from ipaddress import ip_address
from urllib.parse import urlsplit

from backfills.errors import PlainError
from dashboard.config import environment

PREFIX = "BACKFILLWATCH_OIDC_"


@dataclass(frozen=True)
class Provider:
    issuer: str
    client_id: str
    client_secret: str = field(repr=False)
    scopes: str
    groups_claim: str
    groups_by_role: dict[str, frozenset[str]]
    """The provider's groups that hold each role over everything."""


def provider() -> Provider | None:
    issuer, client_id, secret = (_text(name) for name in ("ISSUER", "CLIENT_ID", "CLIENT_SECRET"))
    if not (issuer or client_id or secret):
        return None
    for name, value in (("ISSUER", issuer), ("CLIENT_ID", client_id)):
        if not value:
            raise PlainError(f"Single sign-on needs {PREFIX}{name} too.")
    if not _is_safe(issuer):
        raise PlainError(f"{PREFIX}ISSUER should look like https://login.example.com. Only loopback may use http.")
    roles = ("viewer", "operator", "admin")
    return Provider(
        issuer=issuer.removesuffix("/.well-known/openid-configuration").rstrip("/"),
        client_id=client_id,
        client_secret=secret,
        scopes=" ".join(dict.fromkeys(["openid", *(_text("SCOPES") or "profile email").replace(",", " ").split()])),
        groups_claim=_text("GROUPS_CLAIM") or "groups",
        groups_by_role={role: _names(f"{role.upper()}_GROUPS") for role in roles},
    )


def allows_local_sign_in() -> bool:
    is_on = environment.one_of("BACKFILLWATCH_LOCAL_SIGN_IN", "on", "off") == "on"
    if not (is_on or provider()):
        raise PlainError(f"With BACKFILLWATCH_LOCAL_SIGN_IN off and no {PREFIX}ISSUER, nobody could sign in.")
    return is_on


def _text(name: str) -> str:
    return os.environ.get(f"{PREFIX}{name}", "").strip()


def _names(name: str) -> frozenset[str]:
    return frozenset(each.strip() for each in _text(name).split(",")) - {""}


def _is_safe(url: str) -> bool:
    try:
        parts = urlsplit(url)
        host = parts.hostname or ""
        return bool(host) and (
            parts.scheme == "https"
            or (parts.scheme == "http" and (host == "localhost" or ip_address(host).is_loopback))
        )
    except ValueError:
        return False
