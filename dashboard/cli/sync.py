"""Run one mirror-and-detect cycle in the foreground."""

import argparse
import sys

from backfills import wording
from backfills.errors import PlainError
from dashboard.cli.startup import deployment_named, start_django


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="one deployment; by default, all")
    parser.add_argument("--full", action="store_true", default=None, help="re-read every backfill and run")


def run(arguments: argparse.Namespace) -> int:
    start_django()
    from backfills.models import Deployment
    from scheduler.loops import errors, links, mirror

    deployments = [deployment_named(arguments.name)] if arguments.name else list(Deployment.objects.all())
    if not deployments:
        raise PlainError("No Airflow is connected. Add one with `backfillwatch connect`.")
    status = 0
    for deployment in deployments:
        try:
            mirror.sync(deployment, full=arguments.full, tell=_tell if sys.stderr.isatty() else None)
            if errors.catch_up(deployment):
                mirror.sync(deployment, full=False)  # Findings rest on what was asked.
            links.catch_up(deployment)
        except PlainError as error:
            print(f"backfillwatch: {deployment.name}: {error}", file=sys.stderr)
            status = 2
        else:
            backfills = wording.count(deployment.backfills.count(), "backfill")
            findings = wording.count(deployment.findings.unresolved().count(), "unresolved finding")
            print(f"{deployment.name}: {backfills}, {findings}")
            if deployment.unread_note:
                print(f"backfillwatch: {deployment.name}: {deployment.unread_note}", file=sys.stderr)
                status = 2
    return status


def _tell(progress: str) -> None:
    print(progress, file=sys.stderr)
