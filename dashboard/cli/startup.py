"""What the commands share: getting Django and our own database ready."""

import fcntl
import getpass
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from backfills.errors import PlainError
from dashboard.config.environment import LARGEST_INPUT, prepare_home
from dashboard.runtime import collecting, disk

if TYPE_CHECKING:
    from backfills.models import Deployment


def choose_settings() -> None:
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dashboard.settings")


def start_django() -> None:
    """Set Django up and bring our database up to date, so that any command may be the first."""
    import django
    from django.db import OperationalError

    choose_settings()
    django.setup()
    from dashboard.runtime import schema

    collecting.tune()
    try:
        schema.bring_up_to_date()
    except OperationalError as error:
        cause = str(error).partition("\n")[0]
        name = "DATABASE_URL" if os.environ.get("DATABASE_URL") else "BACKFILLWATCH_HOME"
        raise PlainError(
            disk.problem(error) or f"Cannot open backfillwatch's own database, which {name} names: {cause}"
        ) from None


@contextmanager
def sole_use_of_home() -> Iterator[None]:
    home = prepare_home()
    with (home / "up.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PlainError(f"backfillwatch is already running on the data in {home}.") from None
        yield


def ensure_admin() -> str:
    """Create the first user, and say how to sign in. An admin that was replaced by another is not made again."""
    from django.contrib.auth.models import User

    from dashboard.runtime import schema

    chosen = os.environ.get("BACKFILLWATCH_ADMIN_PASSWORD")
    password = chosen or secrets.token_urlsafe(12)
    with schema.one_at_a_time():
        if admin := User.objects.filter(username="admin").first() or User.objects.filter(is_superuser=True).first():
            return f"Forgot the password of {admin}? Run: backfillwatch manage changepassword {admin}"
        User.objects.create_superuser("admin", password=password)
    if chosen:
        return "Sign in as admin, with the password in BACKFILLWATCH_ADMIN_PASSWORD."
    return f"Sign in as admin, with this password, shown only once: {password}"


def deployment_named(name: str) -> "Deployment":
    from backfills.models import Deployment

    require_name(name)
    if deployment := Deployment.objects.filter(name=name).first():
        return deployment
    raise unknown_deployment(name, list(Deployment.objects.values_list("name", flat=True)))


def require_name(name: str) -> None:
    if "://" in name:
        raise PlainError("That is an address, not a deployment's name. Put --database before an address.")


def unknown_deployment(name: str, known: list[str]) -> PlainError:
    hint = f"Connected: {', '.join(known)}." if known else "Add one with `backfillwatch connect`."
    return PlainError(f"There is no deployment named {name!r}. {hint}")


def read_file(name: str) -> bytes:
    """A file named on the command line, where - is standard input."""
    try:
        with sys.stdin.buffer if name == "-" else Path(name).expanduser().open("rb") as file:
            content: bytes = file.read(LARGEST_INPUT + 1)
    except OSError as error:
        raise PlainError(f"Cannot read {name}: {error.strerror}.") from None
    if len(content) > LARGEST_INPUT:
        raise PlainError(f"{name} is larger than {LARGEST_INPUT:,} bytes.")
    return content


def confirm(question: str, *, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise PlainError("Nothing was changed: there is no terminal to ask on. Add --yes to go ahead.")
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise PlainError("Nothing was changed.")


def shell_user() -> str:
    try:
        return f"{getpass.getuser()} (command line)"
    except (KeyError, OSError):  # A container's user may have no name.
        return "command line"


def note_if_idle(deployment: "Deployment") -> None:
    note_unless_mirrored(deployment.mirrored_at, is_stale=deployment.is_stale)


def note_unless_mirrored(mirrored_at: datetime | str | None, *, is_stale: bool) -> None:
    """Says that accepted work will wait, if a deployment's mirror shows that no loops are running."""
    if is_stale or not mirrored_at:
        print("Note: it waits until `backfillwatch up`, or a worker and beat, is running.", file=sys.stderr)
