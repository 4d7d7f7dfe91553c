"""Settings for mail and alerts, from the environment. docs/settings.md lists the variables."""

import os
from email.utils import parseaddr
from urllib.parse import SplitResult, unquote, urlsplit

from backfills.errors import PlainError

_PORTS = {"smtp": 25, "smtp+tls": 587, "smtps": 465}


def _url(name: str, schemes: list[str], example: str) -> SplitResult:
    """The error leaves the address out, because it may hold a secret."""
    text = os.environ.get(name, "").strip()
    try:
        parts = urlsplit(text)
        if not text or (parts.scheme in schemes and parts.hostname and parts.port != 0):
            return parts
    except ValueError:
        pass
    raise PlainError(f"{name} should look like {example}.")


def _seconds(name: str, default: int, least: int) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= 604_800):
        raise PlainError(f"{name} must be a number of seconds from {least} to 604800, not {text!r}.")
    return int(text)


def _sender() -> str:
    text = os.environ.get("EMAIL_FROM", "").strip() or "backfillwatch <backfillwatch@localhost>"
    if "@" not in parseaddr(text)[1] or not text.isprintable():
        raise PlainError("EMAIL_FROM should look like alerts@example.com, or Name <alerts@example.com>.")
    return text


_server = _url("EMAIL_URL", list(_PORTS), "smtp://host:25, smtp+tls://user:password@host:587 or smtps://host:465")
if _server.query:
    # Ignoring "?tls=true" would send the password in the clear.
    raise PlainError("EMAIL_URL takes no options. For TLS, start it with smtp+tls:// or smtps://.")

# Empty: mail is kept, and not sent.
EMAIL_HOST = _server.hostname or ""
EMAIL_PORT = _server.port or _PORTS.get(_server.scheme, 25)
EMAIL_HOST_USER = unquote(_server.username or "", errors="surrogateescape")
EMAIL_HOST_PASSWORD = unquote(_server.password or "", errors="surrogateescape")
EMAIL_USE_SSL = _server.scheme == "smtps"
EMAIL_USE_TLS = _server.scheme == "smtp+tls"
EMAIL_TIMEOUT = 15
DEFAULT_FROM_EMAIL = SERVER_EMAIL = _sender()

BACKFILLWATCH_ALERT_GRACE = _seconds("BACKFILLWATCH_ALERT_GRACE", default=30, least=0)
BACKFILLWATCH_ALERT_REMINDER = _seconds("BACKFILLWATCH_ALERT_REMINDER", default=4 * 3600, least=1)
BACKFILLWATCH_HEARTBEAT_URL = _url("BACKFILLWATCH_HEARTBEAT_URL", ["http", "https"], "https://host/path").geturl()
# Where links in mail lead while BACKFILLWATCH_URL is unset.
BACKFILLWATCH_LOCAL_URL = os.environ.get("BACKFILLWATCH_LOCAL_URL") or "http://127.0.0.1:8000"
