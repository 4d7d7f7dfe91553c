"""Keeps our own database at this release's schema."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader

from backfills.errors import PlainError

OUR_APPS = ("backfills", "dashboard")
ADVISORY_LOCK = int.from_bytes(b"bfw-migr")


def is_behind(applied: set[tuple[str, str]] | None = None) -> bool:
    """Whether the database lacks a migration of this release.

    Refuses a database that is ahead. `applied` names the migrations of another database than the one in use.
    """
    loader = MigrationLoader(connection if applied is None else None)
    applied = set(loader.applied_migrations) if applied is None else applied
    replaced = {old for migration in loader.disk_migrations.values() for old in migration.replaces}
    if unknown := sorted(each for each in applied - set(loader.disk_migrations) - replaced if each[0] in OUR_APPS):
        raise PlainError(
            f"The database was written by a newer release than {version('backfillwatch')}: it has migration "
            f"{'.'.join(unknown[-1])}. Install that release again, or restore a backup from before the upgrade."
        )
    return not applied >= set(loader.graph.nodes)


def bring_up_to_date() -> None:
    with one_at_a_time():
        if is_behind():
            call_command("migrate", verbosity=0, interactive=False)


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """Hold the lock that migrating and first set-up take.

    Processes on PostgreSQL may share nothing else, so there the lock is the database's.
    """
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_lock(%s)", [ADVISORY_LOCK])
            try:
                yield
            finally:
                cursor.execute("SELECT pg_advisory_unlock(%s)", [ADVISORY_LOCK])
    else:
        with (settings.BACKFILLWATCH_HOME / "migrate.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
