"""Shows a plan once it is built, asks, launches it, and follows it if that is wanted."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from backfills.errors import PlainError
from dashboard.cli.server import Server, print_json, say
from dashboard.cli.startup import confirm
from dashboard.cli.steering import accepted
from dashboard.cli.waiting import NEEDS_PERSON, GaveUp, Waiter

BUILDING_POLL_SECONDS = 0.3
POLLS_BEFORE_A_NOTE = 60


class Launcher:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._flags, self._waiter = vars(arguments), Waiter(arguments)
        self._as_json = self._flags.get("format") == "json"
        self._say = partial(say, arguments)

    def run(self, server: Server, request: Callable[[], Any], key: str | None = None) -> int:
        """`request` gives the plan's preview, in whatever state."""
        try:
            preview = self._built(server, self._waiter.ask(request))
        except GaveUp as error:
            print(f"backfillwatch: {error} Nothing was launched.", file=sys.stderr)
            return NEEDS_PERSON
        if preview["state"] == "blocked":
            return self._refuse(preview)
        pk, status = preview["earlier_action"], 0
        if pk:
            self._say(f"This request has been launched already, as action {pk}. Nothing new was launched.")
        else:
            self._say(*preview["lines"])
            try:
                pk = None if self._flags.get("dry_run") else self._launch(server, preview, key)
            except GaveUp as error:
                print(f"backfillwatch: {error} It may have been launched. See the Activity page.", file=sys.stderr)
                return NEEDS_PERSON
        result = {}
        if pk and self._waiter.is_on:
            status, result = self._waiter.follow(server, action_ids=[pk]), {"result": self._waiter.result}
        if self._as_json:
            print_json({**preview["document"], "action_id": pk, **result})
        return status

    def _built(self, server: Server, preview: Any) -> Any:
        polls = 0
        while preview["state"] == "building":
            server.work_on_plan(preview["plan"])
            preview = self._waiter.ask(partial(server.get, f"/plans/{preview['plan']}/preview"))
            if preview["state"] == "building":
                if (polls := polls + 1) == POLLS_BEFORE_A_NOTE:
                    print(
                        "The plan is still being built. That needs the server's loops to be running.", file=sys.stderr
                    )
                self._waiter.rest(BUILDING_POLL_SECONDS)
        return preview

    def _refuse(self, preview: Any) -> int:
        is_allowed = preview["is_empty"] and self._flags.get("allow_empty")
        if self._as_json:
            print_json(preview["document"])
        self._say(*preview["lines"], *[preview["refusal"]] * bool(is_allowed))
        if not is_allowed:
            raise PlainError(preview["refusal"])
        return 0

    def _launch(self, server: Server, preview: Any, key: str | None) -> int:
        confirm(f"{preview['risk']} Launch this plan?".strip(), yes=self._flags["yes"])
        launch = partial(server.post, f"/plans/{preview['plan']}/launch", {"accepts_risk": True}, key=key)
        action = self._waiter.ask(launch)
        server.note_if_idle(action["deployment"])
        self._say(accepted([action["id"]], self._waiter))
        return int(action["id"])
