"""Encrypt the stored credentials again, after a change of the secret key."""

import argparse

from backfills import wording
from backfills.errors import PlainError
from dashboard.cli.startup import start_django


def describe(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    start_django()
    from backfills.storage.resealing import reseal_all

    count, unreadable = reseal_all()
    print(f"Sealed {wording.count(count, 'secret')} with the current key.")
    if unreadable:
        raise PlainError(no_key_opens(unreadable))
    return 0


def no_key_opens(owners: list[str]) -> str:
    return (
        f"No key opens the secrets of {', '.join(owners)}. Add their key to BACKFILLWATCH_OLD_SECRET_KEYS "
        "and run `backfillwatch reseal`, or enter them again."
    )
