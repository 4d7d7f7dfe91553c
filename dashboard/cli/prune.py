"""Delete what is past retention now. The loops do this once a day."""

import argparse

from dashboard.cli.startup import start_django


def describe(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    start_django()
    from django.utils import timezone

    from scheduler.loops import prune

    counts = prune.prune_now(timezone.now())
    print("\n".join(f"{number:>11,} {kind}" for kind, number in counts.items()) or "Nothing is past retention.")
    return 0
