"""Say how a backfill stands, or wait for its end."""

import argparse

from dashboard.cli import server, steering, waiting


def describe(parser: argparse.ArgumentParser) -> None:
    steering.describe_target(parser)
    waiting.describe(parser)


def run(arguments: argparse.Namespace) -> int:
    target = steering.Target(arguments)
    progress, status = target.get("/progress"), 0
    if target.waiter.is_on:
        status = target.waiter.follow(target.server, target.path)
    elif not target.as_json:
        waiting.print_progress(target.server, progress)
    if target.as_json:
        server.print_json(progress | target.waiter.result)
    return status
