"""Let a backfill that has tried its first dates go on with the others."""

import argparse

from dashboard.cli import steering, waiting


def describe(parser: argparse.ArgumentParser) -> None:
    steering.describe_target(parser)
    waiting.describe(parser)


def run(arguments: argparse.Namespace) -> int:
    target = steering.Target(arguments)
    target.say(*target.get("/progress")["trial"])
    return target.steer("continue")
