"""Show or change when an ordered backfill releases its dates. `none` unsets an option."""

import argparse
from typing import Any

from backfills.errors import PlainError
from dashboard.cli import server, steering

UNHELD = "Nothing holds its dates back."
_SWITCHES = {"finish_in_window", "yield_to_schedule"}


def describe(parser: argparse.ArgumentParser) -> None:
    steering.describe_target(parser)
    steering.describe_pace(parser)
    parser.add_argument("--timezone", metavar="ZONE", default="UTC", help="of times that name none (default UTC)")


def run(arguments: argparse.Namespace) -> int:
    from backfills.pacing.pace import Pace

    body, target = _body(steering.typed_pace(arguments)), steering.Target(arguments)
    if not body:
        sentences = target.get("/progress")["pace"]
        target.say(*sentences or [UNHELD])
        if target.as_json:
            server.print_json({"pace": sentences})
        return 0
    actions = target.send("set_pace", body | {"zone": arguments.timezone})
    target.say(*list(Pace.model_validate(actions[0]["arguments"]["pace"]).sentences()) or [UNHELD])
    return target.finish(actions)


def _body(typed: dict[str, str]) -> dict[str, Any]:
    body: dict[str, Any] = typed | {name: bool(typed[name]) for name in typed.keys() & _SWITCHES}
    if "try_first" in typed:
        if not (dates := typed["try_first"].strip() or "0").isdecimal():
            raise PlainError("--try-first takes a number of dates, such as 3.")
        body["try_first"] = int(dates)
    return body
