"""What the commands that steer a backfill or a chain share, and the flags of a pace."""

import argparse
from typing import TYPE_CHECKING, Any

from backfills.errors import PlainError
from backfills.pacing import pace, windows
from dashboard.cli.startup import note_if_idle, shell_user, start_django

if TYPE_CHECKING:
    from backfills.models import Backfill, Chain


def describe_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", type=int, help="the number in the address of the backfill's page")
    parser.add_argument("--chain", action="store_true", help="the number is that of a chain")


def describe_pace(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--start-at", metavar="TIME", help="release nothing before then, such as 20:00 or '2026-05-13 20:00'")
    add("--window", metavar="TEXT", help="release only then, such as 'Mon-Fri 20:00-06:00, Sat-Sun Europe/Berlin'")
    add("--finish-in-window", action=argparse.BooleanOptionalAction, help="release nothing that would run past its end")
    add("--try-first", metavar="N", help="run so many dates, then wait for `continue`")
    add("--yield-to-schedule", action=argparse.BooleanOptionalAction, help="release nothing while production waits")
    add("--stop-rate", metavar="RATE", help="stop at a rate of failures, such as '20%% of the last 20'")


def typed_pace(arguments: argparse.Namespace) -> dict[str, str]:
    """The flags that were given. An empty one may be an unset variable in a script, so only `none` unsets."""
    given = {name: value for name in pace.FIELDS if (value := getattr(arguments, name)) is not None}
    examples = {"start_at": pace.START_EXAMPLE, "window": windows.EXAMPLE, "stop_rate": pace.RATE_EXAMPLE}
    for name in (name for name, value in given.items() if isinstance(value, str) and not value.strip()):
        raise PlainError(f"--{name.replace('_', '-')} is empty. {examples.get(name, 'Give a number, such as 3.')}")
    return {name: {True: "yes", False: "", "none": ""}.get(value, value) for name, value in given.items()}


def target_of(arguments: argparse.Namespace) -> "Backfill | Chain":
    start_django()
    from backfills.models import Backfill, Chain

    noun, rows = ("chain", Chain.objects.all()) if arguments.chain else ("backfill", Backfill.objects.all())
    if (found := rows.filter(pk=arguments.id).first()) is None:
        raise PlainError(f"There is no {noun} {arguments.id}. Its id is the number in the address of its page.")
    return found


def steer(target: "Backfill | Chain", kind: str, **arguments: Any) -> int:
    from backfills import actions
    from backfills.linking import chains
    from backfills.models import Chain
    from backfills.models.action import ActionKind

    if isinstance(target, Chain):
        made = chains.control(target, ActionKind(kind), user=shell_user(), **arguments)
    else:
        made = [actions.control(target, ActionKind(kind), user=shell_user(), **arguments)]
    note_if_idle(target.deployment)
    print(f"Accepted as action {', '.join(str(each.pk) for each in made)}. Follow it on the Activity page.")
    return 0
