"""Declare that one DAG reads another, correct or switch off such a link, or list the links."""

import argparse
import re

from backfills.errors import PlainError
from dashboard.cli.startup import deployment_named, shell_user, start_django


def describe(parser: argparse.ArgumentParser) -> None:
    # Without this, argparse takes "-6d" for an option.
    parser._negative_number_matcher = re.compile(r"^-\d")
    add = parser.add_argument
    add("name", metavar="NAME", help="the deployment")
    add("upstream", metavar="UPSTREAM", nargs="?", help="alone: list this DAG's links")
    add("downstream", metavar="DOWNSTREAM", nargs="?")
    change = parser.add_mutually_exclusive_group().add_argument
    change(
        "--offset",
        nargs="+",
        action="extend",
        metavar="DURATION",
        help="how long before the downstream date its inputs lie: 0, 1d, -6d (later) or a range such as 1h..24h",
    )
    change("--off", action="store_true", help="have plans and findings ignore the link")
    change("--reset", action="store_true", help="forget what was declared, and switch it on")
    add("--upstream-task", action="append", default=[], metavar="T", help="with --offset: the task that writes")
    add("--downstream-task", action="append", default=[], metavar="T", help="with --offset: the task that reads")


def run(arguments: argparse.Namespace) -> int:
    start_django()
    from django.db.models import Q

    from backfills.linking import links

    deployment, pair = deployment_named(arguments.name), (arguments.upstream or "", arguments.downstream or "")
    tasks = {
        "upstream_tasks": " ".join(arguments.upstream_task),
        "downstream_tasks": " ".join(arguments.downstream_task),
    }
    if arguments.offset:
        links.declare(deployment, *pair, ", ".join(arguments.offset), user=shell_user(), **tasks)
    elif arguments.upstream_task or arguments.downstream_task:
        raise PlainError("Give --offset with the tasks. For the same date, that is --offset 0.")
    elif arguments.off or arguments.reset:
        (links.switch_off if arguments.off else links.reset)(deployment, *pair, user=shell_user())
    shown = deployment.links.select_related("upstream", "downstream").order_by("upstream__name", "downstream__name")
    dags = [links.dag_named(deployment, name) for name in pair if name]
    if len(dags) == 2:
        shown = shown.filter(upstream=dags[0], downstream=dags[1])
    elif dags:
        shown = shown.filter(Q(upstream=dags[0]) | Q(downstream=dags[0]))
    if all(pair) and not (shown or arguments.reset):
        raise PlainError("There is no such link. To declare it, give --offset. For the same date, that is --offset 0.")
    for link in shown:
        print(
            f"{link}{' (switched off)' * link.is_off}",
            *(f"  {each.text} {each.how}" for each in link.strands),
            sep="\n",
        )
    if not shown:
        print("No link is known.")
    if deployment.is_api_only and not all(pair):
        print(links.BY_API_ALONE)
    return 0
