"""Bring backfillwatch's own database up to date, and create the first admin."""

import argparse

from dashboard.cli.startup import ensure_admin, start_django


def describe(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    start_django()
    print(f"The database is up to date.\n{ensure_admin()}")
    return 0
