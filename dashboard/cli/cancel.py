"""Cancel a backfill, and optionally stop its running runs."""

import argparse

from dashboard.cli import steering
from dashboard.cli.startup import confirm


def describe(parser: argparse.ArgumentParser) -> None:
    steering.describe_target(parser)
    parser.add_argument("--stop-running", action="store_true", help="also mark its running runs failed, after asking")
    parser.add_argument("--yes", action="store_true", help="stop them without asking")


def run(arguments: argparse.Namespace) -> int:
    target = steering.Target(arguments)
    if arguments.stop_running:
        lines = target.get("/progress", at_work=True)["at_work"]
        head = "These are killed, as is any that starts meanwhile:" if lines else "No run was at work when last seen."
        target.say(head, *(f"  {line}" for line in lines))
        confirm("Stop now?", yes=arguments.yes)
    return target.steer("cancel", {"stop_running": arguments.stop_running})
