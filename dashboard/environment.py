"""Settings from the environment. Importing this touches nothing, so `check --database` can use it."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from backfills.errors import PlainError


def home() -> Path:
    if chosen := os.environ.get("BACKFILLWATCH_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "backfillwatch"


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "backfillwatch"


def history_days() -> int:
    return _whole_number("BACKFILLWATCH_HISTORY_DAYS", default=400, least=0, most=36_500)


def api_budget() -> int:
    return _whole_number("BACKFILLWATCH_API_BUDGET", default=10, least=1, most=1000)


def statement_timeout() -> int:
    return _whole_number("BACKFILLWATCH_STATEMENT_TIMEOUT", default=30, least=1, most=3600)


def proxies() -> int:
    return _whole_number("BACKFILLWATCH_PROXIES", default=0, least=0, most=10)


def hsts_seconds() -> int:
    return _whole_number("BACKFILLWATCH_HSTS_SECONDS", default=30 * 86_400, least=0, most=730 * 86_400)


def _whole_number(name: str, *, default: int, least: int, most: int) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not (text.isdecimal() and least <= int(text) <= most):
        raise PlainError(f"{name} must be a whole number from {least} to {most}, not {text!r}.")
    return int(text)


def public_url() -> str:
    url = os.environ.get("BACKFILLWATCH_URL", "").strip().rstrip("/")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.path
    except ValueError:
        is_valid = False
    if url and not is_valid:
        raise PlainError("BACKFILLWATCH_URL should look like https://backfills.example.com, with no path.")
    return url


def prepare_home() -> Path:
    folder = home()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "broker").mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise PlainError(f"Cannot use {folder} as BACKFILLWATCH_HOME: {error.strerror}.") from None
    return folder


def secret_key() -> str:
    return os.environ.get("BACKFILLWATCH_SECRET_KEY") or lasting_secret(home() / "secret_key")


def lasting_secret(file: Path) -> str:
    """The secret in a file that only this user can read, made on first use."""
    try:
        if not file.exists():
            # Linked into place whole, so that two first starts agree on one secret.
            with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:
                draft.write(secrets.token_urlsafe(48))
                draft.flush()
                with suppress(FileExistsError):
                    os.link(draft.name, file)
        secret = file.read_text().strip()
    except OSError as error:
        raise PlainError(f"Cannot use {file}: {error.strerror}.") from None
    if not secret:
        raise PlainError(f"{file} is empty. Restore it, or delete it to have a new one made.")
    return secret
