"""Follows a backfill until it ends or needs a person, and gives the exit status for that."""

import argparse
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from backfills import wording
from backfills.errors import PlainError
from dashboard.cli.server import Refused, Server, Unreachable

RIGHT, CHECK, REFUSED, NEEDS_PERSON = range(4)
_STATUSES = {"right": RIGHT, "check": CHECK, "needs_person": NEEDS_PERSON}
POLL_SECONDS = 2.0
LONGEST_OUTAGE_SECONDS = 15 * 60
LONGEST_READING_SECONDS = 120
# A log gets a line no more often than the first, unless the status changes. CI systems end a job that stays silent.
LINE_SECONDS, LONGEST_SILENCE_SECONDS = 30, 300


class GaveUp(PlainError):
    """The time is up, or the server has stayed away."""


def describe(parser: argparse.ArgumentParser) -> None:
    text = "follow it; exit 0 if all is right, 1 if there is something to check, 3 if it needs a person"
    parser.add_argument("--wait", action="store_true", help=text)
    parser.add_argument("--timeout", metavar="DURATION", help="with --wait: exit 3 after so long, such as 90m or 2h30m")


def _seconds(text: str) -> int:
    from backfills.linking.date_rules import parse_offsets

    try:
        ((seconds, other),) = parse_offsets(re.sub(r"(?<=[a-zA-Z]) +(?=\d)", "", text))
    except (PlainError, ValueError):
        seconds = other = 0
    if seconds <= 0 or seconds != other:
        raise PlainError("--timeout takes a length of time with its unit, such as 45s, 90m or 2h30m.")
    return seconds


def describe_progress(progress: dict[str, Any]) -> str:
    end = progress["likely_end"]
    ends = f" It is likely to end at {wording.moment(datetime.fromisoformat(end))}." if end else ""
    return f"{progress['name']}: {progress['headline']}.{ends}"


def print_progress(server: Server, progress: dict[str, Any]) -> None:
    page = [server.address + progress["path"]] * bool(server.address)
    print(describe_progress(progress), *progress["lines"], *page, sep="\n")


class Waiter:
    """Make it before anything is asked for, since it checks the flags. The time counts from then."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        timeout = getattr(arguments, "timeout", None)
        self.is_on, self._as_text = getattr(arguments, "wait", False), getattr(arguments, "format", "text") == "text"
        if timeout is not None and not self.is_on:
            raise PlainError("--timeout needs --wait.")
        self._deadline = time.monotonic() + (float("inf") if timeout is None else _seconds(timeout))
        self._hint = "See the Activity page."
        self._said, self._said_at = ("", ""), float("-inf")
        self._bar: Any = None
        self.result: dict[str, Any] = {}
        """For `--format json`: the last that was seen of it, with the verdict."""

    def ask(self, call: Callable[[], Any]) -> Any:
        """Makes a call that may be repeated. With --wait, it is, for as long as the server is away."""
        began, is_told = time.monotonic(), False
        while True:
            try:
                return call()
            except Unreachable as error:
                if not self.is_on:
                    raise
                if time.monotonic() - began > LONGEST_OUTAGE_SECONDS:
                    raise GaveUp(str(error)) from None
                if not is_told:
                    is_told = True
                    self._say(f"{error} Still trying.")
            self.rest()

    def rest(self, seconds: float | None = None) -> None:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise GaveUp("The time is up.")
        time.sleep(min(seconds or POLL_SECONDS, left))

    def follow(self, server: Server, path: str = "", action_ids: Sequence[int] = ()) -> int:
        """Waits for the actions, and then for the backfill or chain at `path`: by default, the one that they made."""
        try:
            with self._closing_the_bar():
                made = ""
                for pk in action_ids:
                    action = self._ended(server, pk, path)
                    if action["state"] != "done" or not (path or action["backfill"]):
                        return self._end_at(action)
                    made = f"/backfills/{action['backfill']}"
                self._watch(server, path or made, with_its_chain=not path)
        except (GaveUp, Refused) as error:  # Such as a token that has expired meanwhile.
            self.result |= {"verdict": "timed_out" if isinstance(error, GaveUp) else "needs_person"}
            print(f"backfillwatch: {error} It goes on. {self._hint}", file=sys.stderr)
            return NEEDS_PERSON
        except KeyboardInterrupt:
            print(f"\nIt goes on. {self._hint}", file=sys.stderr)
            raise
        if self._as_text:
            print_progress(server, self.result)
        return _STATUSES[self.result["verdict"]]

    def _note_path(self, path: str) -> None:
        _, kind, pk = path.split("/")
        self._hint = f"To follow it, run: backfillwatch status {pk}{' --chain' * (kind == 'chains')} --wait"

    def _ended(self, server: Server, pk: int, path: str) -> Any:
        self._hint = f"Follow action {pk} on the Activity page, or find it with: backfillwatch list"
        while True:
            action = self.ask(lambda: server.get(f"/actions/{pk}"))
            if path or action["backfill"]:
                self._note_path(path or f"/backfills/{action['backfill']}")
            if action["replacement_action"]:
                return self._ended(server, action["replacement_action"], path)
            if action["state"] != "working":
                return action
            self._log("action", action["message"])
            self.rest(POLL_SECONDS / 4)

    def _end_at(self, action: dict[str, Any]) -> int:
        verdict, status = {"done": ("right", RIGHT), "asking": ("needs_person", NEEDS_PERSON)}.get(
            action["state"], ("check", CHECK) if action["backfill"] and action["plan"] else ("refused", REFUSED)
        )
        self.result = {"verdict": verdict, "lines": [action["message"]]}
        if status != RIGHT:
            answer = f" Answer action {action['id']} on the Activity page." * (status == NEEDS_PERSON)
            print(f"backfillwatch: {action['message']}{answer}", file=sys.stderr)
        elif self._as_text:
            print(action["message"])
        return status

    def _watch(self, server: Server, path: str, *, with_its_chain: bool = False) -> None:
        self._note_path(path)
        running_at = time.monotonic()
        while True:
            self.result = self.ask(lambda: server.get(f"{path}/progress"))
            if with_its_chain and self.result["chain"]:
                self._watch(server, f"/chains/{self.result['chain']}")
                return
            if self.result["verdict"] == "running":
                running_at = time.monotonic()
            elif self.result["is_final"] or time.monotonic() - running_at > LONGEST_READING_SECONDS:
                return
            self._show(self.result)
            self.rest()

    def _show(self, progress: dict[str, Any]) -> None:
        why = progress["lines"][:1] if progress["verdict"] == "running" else ["Its tasks are being read."]
        if not sys.stderr.isatty():
            self._log(progress["status"], " ".join([describe_progress(progress), *why]))
            return
        from tqdm import tqdm

        layout = "{n:,}/{total:,} |{bar:20}| {desc}"
        if self._bar is None:
            columns, rows = shutil.get_terminal_size()  # tqdm draws nothing on a terminal that has no size set.
            self._bar = tqdm(total=1, bar_format=layout, leave=False, ncols=columns - 1, nrows=rows)
        bar = self._bar
        bar.total, bar.n = progress["total"] or 1, progress["total"] - progress["remaining"]
        bar.set_description_str(" ".join([describe_progress(progress), *why]))

    def _log(self, stage: str, line: str) -> None:
        pause = LINE_SECONDS if line != self._said[1] else LONGEST_SILENCE_SECONDS
        if line and (stage != self._said[0] or time.monotonic() - self._said_at >= pause):
            self._said, self._said_at = (stage, line), time.monotonic()
            self._say(line)

    def _say(self, line: str) -> None:
        if self._bar is not None:
            self._bar.clear()
        print(line, file=sys.stderr, flush=True)

    @contextmanager
    def _closing_the_bar(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._bar is not None:
                self._bar.close()
