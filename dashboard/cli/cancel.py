"""Cancel a backfill, and optionally stop its running runs."""

import argparse

from dashboard.cli import steering
from dashboard.cli.startup import confirm


def describe(parser: argparse.ArgumentParser) -> None:
    steering.describe_target(parser)
    parser.add_argument("--stop-running", action="store_true", help="also mark its running runs failed, after asking")
    parser.add_argument("--yes", action="store_true", help="stop them without asking")


def run(arguments: argparse.Namespace) -> int:
    target = steering.target_of(arguments)
    from backfills.models import Chain
    from backfills.progress import at_work

    if not arguments.stop_running:
        return steering.steer(target, "cancel")
    lines = [
        line for each in (target.members if isinstance(target, Chain) else [target]) for line in at_work.lines(each)
    ]
    print("These are killed, as is any that starts meanwhile:" if lines else "No run was at work when last seen.")
    print(*(f"  {line}" for line in lines), sep="\n", flush=True)
    confirm("Stop now?", yes=arguments.yes)
    return steering.steer(target, "stop")
