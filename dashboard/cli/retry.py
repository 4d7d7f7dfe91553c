"""Run the failed and cancelled dates of a backfill again."""

import argparse

from dashboard.cli import steering, waiting


def describe(parser: argparse.ArgumentParser) -> None:
    steering.describe_target(parser)
    add = parser.add_argument
    add("--start-from", choices=["failed-tasks", "first-task"], default="first-task", help="default %(default)s")
    add("--run-on-latest-version", action=argparse.BooleanOptionalAction, help="default: as the backfill has it")
    waiting.describe(parser)


def run(arguments: argparse.Namespace) -> int:
    start_from = arguments.start_from.replace("-", "_")
    body = {"start_from": start_from, "run_on_latest_version": arguments.run_on_latest_version}
    return steering.Target(arguments).steer("retry", body)
