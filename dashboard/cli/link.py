"""Declare that one DAG reads another, correct or switch off such a link, or list the links."""

import argparse
import re

from backfills.errors import PlainError
from dashboard.cli import server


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
    server.describe(parser)


def run(arguments: argparse.Namespace) -> int:
    asked = server.server_for(arguments)
    deployment, pair = (
        asked.deployment(arguments.name),
        [(arguments.upstream or "").strip(), (arguments.downstream or "").strip()],
    )
    named = {"deployment": arguments.name, "upstream_dag_id": pair[0], "downstream_dag_id": pair[1]}
    tasks = {"upstream_tasks": arguments.upstream_task, "downstream_tasks": arguments.downstream_task}
    if arguments.offset:
        asked.post("/links/declare", named | tasks | {"offsets": arguments.offset})
    elif any(tasks.values()):
        raise PlainError("Give --offset with the tasks. For the same date, that is --offset 0.")
    elif arguments.off or arguments.reset:
        asked.post("/links/switch_off" if arguments.off else "/links/reset", named)
    # Each name is asked for, so that a misspelt one is told.
    *_, shown = (
        list(asked.items("/links", deployment=arguments.name, dag_id=name)) for name in [*filter(None, pair)] or [None]
    )
    shown = sorted((each for each in shown if not all(pair) or _ends(each) == pair), key=_ends)
    if all(pair) and not (shown or arguments.reset):
        raise PlainError("There is no such link. To declare it, give --offset. For the same date, that is --offset 0.")
    if arguments.format == "json":
        server.print_json({"items": shown, "count": len(shown)})
        return 0
    for link in shown:
        print(" → ".join(_ends(link)) + " (switched off)" * link["is_off"])
        print(*(f"  {each['text']} {each['how_known']}\n" for each in link["strands"]), sep="", end="")
    if not shown:
        print("No link is known.")
    if deployment["links_note"] and not all(pair):
        print(deployment["links_note"])
    return 0


def _ends(link: dict[str, str]) -> list[str]:
    return [link["upstream_dag_id"], link["downstream_dag_id"]]
