"""Print the report on a backfill or a chain, for an incident ticket."""

import argparse

from dashboard.cli import server, steering


def describe(parser: argparse.ArgumentParser) -> None:
    steering.describe_target(parser, "markdown", "json")


def run(arguments: argparse.Namespace) -> int:
    target = steering.Target(arguments)
    if target.as_json:
        server.print_json(target.get("/report"))
    else:
        print(target.get("/report/text")["markdown"].rstrip())
    return 0
