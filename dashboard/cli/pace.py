"""Show or change when an ordered backfill releases its dates. `none` unsets an option."""

import argparse

from backfills.planning.dates import parse_zone
from dashboard.cli import steering


def describe(parser: argparse.ArgumentParser) -> None:
    steering.describe_target(parser)
    steering.describe_pace(parser)
    parser.add_argument("--timezone", metavar="ZONE", default="UTC", help="of times that name none (default UTC)")


def run(arguments: argparse.Namespace) -> int:
    typed, target = steering.typed_pace(arguments), steering.target_of(arguments)
    from backfills import actions

    pace = actions.changed_pace(target.pace, typed, parse_zone(arguments.timezone), target.deployment.airflow_now())
    print(*list(pace.sentences()) or ["Nothing holds its dates back."], sep="\n")
    return steering.steer(target, "set_pace", pace=pace) if typed else 0
