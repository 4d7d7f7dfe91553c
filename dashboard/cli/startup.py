"""What the commands share: getting Django and our own database ready."""

import fcntl
import os
from typing import TYPE_CHECKING

from backfills.errors import PlainError

if TYPE_CHECKING:
    from backfills.models import Deployment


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
