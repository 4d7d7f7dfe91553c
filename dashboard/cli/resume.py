"""Resume a paused backfill."""

import argparse

from dashboard.cli import steering, waiting


def describe(parser: argparse.ArgumentParser) -> None:
    steering.describe_target(parser)
    waiting.describe(parser)


def run(arguments: argparse.Namespace) -> int:
    return steering.Target(arguments).steer("resume")
