"""What the commands that steer a backfill or a chain share, and the flags of a pace."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from backfills.errors import PlainError
from dashboard.cli import server as servers
from dashboard.cli.server import Refused, Server, print_json
from dashboard.cli.waiting import Waiter


def describe_target(parser: argparse.ArgumentParser, *formats: str) -> None:
    parser.add_argument("id", metavar="ID", type=_number, help="the backfill's number, such as 12 for #12")
    parser.add_argument("--chain", action="store_true", help="the number is that of a chain")
    servers.describe(parser, *formats)


def _number(text: str) -> int:
    if not (digits := text.strip().removeprefix("#")).isdecimal():
        raise argparse.ArgumentTypeError("give a number, such as 12 for #12")
    return int(digits)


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
    from backfills.pacing import pace, windows

    given = {name: value for name in pace.FIELDS if (value := getattr(arguments, name)) is not None}
    examples = {"start_at": pace.START_EXAMPLE, "window": windows.EXAMPLE, "stop_rate": pace.RATE_EXAMPLE}
    for name in (name for name, value in given.items() if isinstance(value, str) and not value.strip()):
        raise PlainError(f"--{name.replace('_', '-')} is empty. {examples.get(name, 'Give a number, such as 3.')}")
    return {name: {True: "yes", False: "", "none": ""}.get(value, value) for name, value in given.items()}


class Target:
    """The backfill or the chain that a command names."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self.waiter = arguments, Waiter(arguments)
        self.server: Server = servers.server_for(arguments)
        self._noun, self.as_json = "chain" if arguments.chain else "backfill", arguments.format == "json"
        self.path = f"/{self._noun}s/{arguments.id}"
        self.say = partial(servers.say, arguments)

    def get(self, part: str = "", **query: object) -> Any:
        with self._naming_a_wrong_id():
            return self.server.get(f"{self.path}{part}", **query)

    @contextmanager
    def _naming_a_wrong_id(self) -> Iterator[None]:
        try:
            yield
        except Refused as error:
            if error.status != 404:
                raise
            listing = "Its id is the number in the address of its page."
            raise PlainError(f"There is no {self._noun} {self._arguments.id}. {listing}") from None

    def send(self, verb: str, body: object = None) -> list[Any]:
        """Asks for a control, and returns its actions."""
        with self._naming_a_wrong_id():
            made = self.server.post(f"{self.path}/{verb}", body)
        return made if isinstance(made, list) else [made]

    def finish(self, actions: Sequence[Any]) -> int:
        ids, status = [each["id"] for each in actions], 0
        for name in {each["deployment"] for each in actions}:
            self.server.note_if_idle(name)
        self.say(accepted(ids, self.waiter))
        if self.waiter.is_on:
            status = self.waiter.follow(self.server, self.path, ids)
        if self.as_json:
            print_json({"actions": actions, "result": self.waiter.result or None})
        return status

    def steer(self, verb: str, body: object = None) -> int:
        return self.finish(self.send(verb, body))


def accepted(action_ids: Sequence[int], waiter: Waiter) -> str:
    hint = "" if waiter.is_on else " Follow it on the Activity page."
    return f"Accepted as action {', '.join(map(str, action_ids))}.{hint}"
