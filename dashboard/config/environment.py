"""Settings from the environment. Importing this touches nothing, so `check --database` can use it."""

import os
import re
import secrets
import shlex
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from backfills.errors import PlainError

DATABASE_FILE = "backfillwatch.sqlite3"
# In bytes, of a request's body or a file named on the command line.
LARGEST_INPUT = 2_000_000


def home() -> Path:
    if chosen := os.environ.get("BACKFILLWATCH_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "backfillwatch"


def existing_database() -> Path:
    if not (file := home() / DATABASE_FILE).is_file():
        raise PlainError(f"There is no database in {home()}. Set BACKFILLWATCH_HOME to the data folder.")
    return file


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "backfillwatch"


def history_days() -> int:
    return _whole_number("BACKFILLWATCH_HISTORY_DAYS", default=400, least=0, most=36_500)


def retention_days() -> int:
    return _whole_number("BACKFILLWATCH_RETENTION_DAYS", default=400, least=1, most=36_500)


def audit_days() -> int:
    return _whole_number("BACKFILLWATCH_AUDIT_DAYS", default=730, least=1, most=36_500)


def task_runs() -> int:
    return _whole_number("BACKFILLWATCH_TASK_RUNS", default=20_000, least=0, most=100_000_000)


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
    if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
        raise PlainError(f"{name} must be a whole number from {least} to {most}, not {text!r}.")
    return int(text)


def one_of(name: str, *options: str) -> str:
    """A variable that must be one of the options. The first option is the default."""
    text = os.environ.get(name, "").strip().lower() or options[0]
    if text not in options:
        raise PlainError(f"{name} must be {' or '.join(options)}, not {text!r}.")
    return text


def allowed_hosts() -> list[str]:
    hosts = os.environ.get("BACKFILLWATCH_ALLOWED_HOSTS", "").replace(",", " ").split()
    if not all(re.fullmatch(r"\*|[\w.-]+|\[[\w:.%]+\]", host) for host in hosts):
        raise PlainError(
            "BACKFILLWATCH_ALLOWED_HOSTS takes host names with no scheme or port, such as a.example.com,.example.org."
        )
    return hosts


def check_token_commands() -> None:
    for name, command in os.environ.items():
        if name.startswith("BACKFILLWATCH_TOKEN_COMMAND_"):
            try:
                shlex.split(command)
            except ValueError as error:
                raise PlainError(f"{name} is not a whole command: {str(error).lower()}.") from None


def postgresql() -> dict[str, Any] | None:
    """Django's settings for DATABASE_URL. No error repeats the address, which holds a password."""
    if not (url := os.environ.get("DATABASE_URL", "").strip()):
        return None
    import dj_database_url
    from psycopg import pq

    if not url.startswith(("postgres://", "postgresql://")):
        raise PlainError("DATABASE_URL must start with postgresql://. Unset it to use SQLite.")
    try:
        database: dict[str, Any] = dict(dj_database_url.parse(url, conn_max_age=60, conn_health_checks=True))
    except ValueError:
        database = {}
    if not database.get("NAME") or "@" in database["NAME"]:
        raise PlainError(
            "DATABASE_URL should look like postgresql://user:password@host:5432/name, with the password URL-encoded."
        )
    options = database.get("OPTIONS", {})
    if unknown := sorted(set(options) - {each.keyword.decode() for each in pq.Conninfo.get_defaults()}):
        raise PlainError(f"DATABASE_URL has the option {unknown[0]!r}, which PostgreSQL does not know.")
    # Without these, a server that vanishes would hold a thread for a quarter of an hour or more.
    patience = {"connect_timeout": 10, "keepalives_idle": 30, "keepalives_interval": 10, "tcp_user_timeout": 60_000}
    return database | {"OPTIONS": patience | options}


def redis_url() -> str:
    url = os.environ.get("REDIS_URL", "").strip()
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if url and not (is_valid and re.fullmatch(r"/?[0-9]*", parts.path)):
        raise PlainError("REDIS_URL should look like redis://host:6379/0, or rediss://:password@host:6379/0 for TLS.")
    if url.startswith("rediss:") and "ssl_cert_reqs=" not in parts.query:
        # Celery would otherwise accept any certificate.
        return f"{url}{'&' if parts.query else '?'}ssl_cert_reqs=required"
    return url


def public_url() -> str:
    url = os.environ.get("BACKFILLWATCH_URL", "").strip().rstrip("/")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if url and not (is_valid and re.fullmatch(r"\w+://[^\s/?#@]+", url)):
        raise PlainError("BACKFILLWATCH_URL should look like https://backfills.example.com, with no path.")
    return url


def prepare_home() -> Path:
    folder = home()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "broker").mkdir(mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise PlainError(f"Cannot use {folder} as BACKFILLWATCH_HOME: {error.strerror}.") from None
    return folder


def secret_key() -> str:
    key = os.environ.get("BACKFILLWATCH_SECRET_KEY", "").strip()
    if "," in key:
        raise PlainError("BACKFILLWATCH_SECRET_KEY is one key, with no comma. Old keys have a variable of their own.")
    return key or lasting_secret(home() / "secret_key")


def old_secret_keys() -> list[str]:
    return [key.strip() for key in os.environ.get("BACKFILLWATCH_OLD_SECRET_KEYS", "").split(",") if key.strip()]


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
