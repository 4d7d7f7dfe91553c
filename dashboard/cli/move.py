"""Copy everything from the data folder into the empty PostgreSQL database that DATABASE_URL names."""

import argparse
import os
import sys

from backfills.errors import PlainError
from dashboard.cli.reseal import no_key_opens
from dashboard.cli.startup import sole_use_of_home, start_django
from dashboard.config import environment


def describe(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    if not os.environ.get("DATABASE_URL"):
        raise PlainError("Set DATABASE_URL to the PostgreSQL database to move into.")
    database, key = environment.existing_database(), environment.home() / "secret_key"
    with sole_use_of_home():
        start_django()
        from django.conf import settings

        from backfills.storage.resealing import reseal_all
        from dashboard.runtime import moving

        moving.move(database, lambda table, count: print(f"{count:>11,} {table}", flush=True))
        if key.exists():
            settings.SECRET_KEY_FALLBACKS.append(environment.lasting_secret(key))
        _, unreadable = reseal_all()
    if unreadable:
        print(f"Note: {no_key_opens(unreadable)}", file=sys.stderr)
    print(f"Moved. {database} is unchanged, and is not used while DATABASE_URL is set.")
    return 0
