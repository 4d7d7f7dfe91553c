"""List backfills, newest first."""

import argparse

from backfills import wording
from dashboard.cli import server

HEADINGS = ("ID", "DEPLOYMENT", "DAG", "ORIGIN", "STATUS", "ENDED", "FROM (UTC)", "TO (UTC)", "BY")


def describe(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", nargs="?", help="only this deployment's")
    add("--dag", metavar="DAG")
    add("--status", metavar="STATUS", help="such as running, stopped or failed")
    add("--origin", choices=["native", "ordered", "catchup", "clear", "all"], default="all")
    add("--limit", metavar="N", type=int, default=20, help="default %(default)s, at most 1000")
    server.describe(parser)


def run(arguments: argparse.Namespace) -> int:
    asked = server.server_for(arguments)
    if arguments.name is not None:
        asked.deployment(arguments.name)
    filters = {"deployment": arguments.name, "dag_id": arguments.dag, "status": arguments.status}
    page = asked.get("/backfills", origin=arguments.origin, limit=arguments.limit, **filters)
    if arguments.format == "json":
        server.print_json(page)
        return 0
    rows = [
        (
            *(str(each["id"]), each["deployment"], each["dag_id"], each["origin"], each["caveat"] or each["status"]),
            *(f"{each['total'] - each['remaining']}/{each['total']}", each["from_date"][:10], each["to_date"][:10]),
            each["created_by"],
        )
        for each in page["items"]
    ]
    widths = [max(map(len, column)) for column in zip(HEADINGS, *rows, strict=True)]
    for row in [HEADINGS, *rows] if rows else [["No backfill fits."]]:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip())
    if (more := page["count"] - len(rows)) > 0:
        print(f"And {wording.count(more, 'older one')}. Use --limit to see more.")
    return 0
