"""What the commands share: getting Django and our own database ready."""

import fcntl
import getpass
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from backfills.errors import PlainError

if TYPE_CHECKING:
    from backfills.models import Deployment


LARGEST_FILE = 2_000_000


def choose_settings() -> None:
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dashboard.settings")


def start_django() -> None:
    """Set Django up and bring our database up to date, so that any command may be the first."""
    import django
    from django.conf import settings
    from django.core.management import call_command
    from django.db import OperationalError, connection
    from django.db.migrations.executor import MigrationExecutor

    choose_settings()
    django.setup()
    try:
        with (settings.BACKFILLWATCH_HOME / "migrate.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            executor = MigrationExecutor(connection)
            if executor.migration_plan(executor.loader.graph.leaf_nodes()):
                call_command("migrate", verbosity=0, interactive=False)
    except OperationalError as error:
        cause = str(error).partition("\n")[0]
        raise PlainError(f"Cannot open backfillwatch's own database: {cause}") from None


def deployment_named(name: str) -> "Deployment":
    from backfills.models import Deployment

    if "://" in name:
        raise PlainError("That is an address, not a deployment's name. Put --database before an address.")
    if deployment := Deployment.objects.filter(name=name).first():
        return deployment
    names = ", ".join(Deployment.objects.values_list("name", flat=True))
    hint = f"Connected: {names}." if names else "Add one with `backfillwatch connect`."
    raise PlainError(f"There is no deployment named {name!r}. {hint}")


def read_file(name: str) -> bytes:
    """A file named on the command line, where - is standard input."""
    try:
        with sys.stdin.buffer if name == "-" else Path(name).expanduser().open("rb") as file:
            content: bytes = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise PlainError(f"Cannot read {name}: {error.strerror}.") from None
    if len(content) > LARGEST_FILE:
        raise PlainError(f"{name} is larger than {LARGEST_FILE:,} bytes.")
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
    if deployment.is_stale or deployment.mirrored_at is None:
        print("Note: it waits until `backfillwatch up`, or a worker and beat, is running.", file=sys.stderr)
