"""The JSON API as the commands call it: over HTTP with a token, or in this process on the local data."""

import argparse
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from backfills.errors import PlainError
from dashboard.cli import startup

if TYPE_CHECKING:
    import httpx

SERVER, TOKEN = "BACKFILLWATCH_SERVER", "BACKFILLWATCH_TOKEN"
PREFIX = "/api/v1"
CONNECT_SECONDS, ANSWER_SECONDS = 10, 120


class Unreachable(PlainError):
    """The server may only be restarting."""


class Refused(PlainError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def describe(parser: argparse.ArgumentParser, *formats: str) -> None:
    """Adds the flags of every command that can use a server."""
    text = f"use this backfillwatch, with the token in {TOKEN}, and store nothing (default: {SERVER})"
    parser.add_argument("--server", metavar="URL", default=argparse.SUPPRESS, help=text)
    choices = formats or ("text", "json")
    parser.add_argument("--format", choices=choices, default=choices[0])


def address_in(arguments: argparse.Namespace) -> str:
    """Empty for the local data. An unset variable behind --server must not mean that."""
    given = getattr(arguments, "server", None)
    if given is not None and not given.strip():
        raise PlainError("--server is empty. Give an address such as https://backfills.example.com.")
    return str(given or os.environ.get(SERVER, "")).strip()


def server_for(arguments: argparse.Namespace) -> "Server":
    address = address_in(arguments)
    return Server.at(address, os.environ.get(TOKEN, "")) if address else Server.local()


class Server:
    def __init__(self, client: "httpx.Client", address: str = "") -> None:
        self._client, self.address = client, address

    @classmethod
    def local(cls) -> "Server":
        import httpx

        startup.start_django()
        transport = httpx.WSGITransport(_answer_here)
        return cls(httpx.Client(base_url=f"http://localhost{PREFIX}", transport=transport, trust_env=False))

    @classmethod
    def at(cls, address: str, token: str) -> "Server":
        """Raises unless it is a backfillwatch of a fitting version that takes the token."""
        import httpx

        if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s@?#]*)?", address, re.IGNORECASE):
            raise PlainError("The server's address should look like https://backfills.example.com, with no password.")
        address, token = address.rstrip("/").removesuffix(PREFIX), token.strip().removeprefix("Bearer ")
        if not re.fullmatch(r"[!-~]+", token):
            fault = "holds something other than a token" if token else "is not set"
            raise PlainError(f"{TOKEN} {fault}. Make one at {address}/account/.")
        timeout = httpx.Timeout(ANSWER_SECONDS, connect=CONNECT_SECONDS)
        try:
            client = httpx.Client(
                base_url=address + PREFIX, headers={"Authorization": f"Bearer {token}"}, timeout=timeout
            )
        except httpx.InvalidURL as error:
            raise PlainError(f"{address} is no address: {error}.") from None
        server = cls(client, address)
        server._require_version()
        return server

    def _require_version(self) -> None:
        """A later release keeps what an earlier one's commands use, so only an older server is a fault."""
        from importlib.metadata import version

        try:
            me = self.get("/me")
        except Refused as error:
            raise self._stranger(f"answers {error.status}") if error.status == 404 else error from None
        if not (isinstance(me, dict) and "username" in me):
            raise self._stranger("gives a foreign answer")
        theirs, ours = me.get("version") or "0.1.0", version("backfillwatch")
        their_release, our_release = ([int(n) for n in re.findall(r"\d+", each)[:2]] for each in (theirs, ours))
        if their_release < our_release or their_release[:1] != our_release[:1]:
            raise PlainError(
                f"{self.address} runs backfillwatch {theirs}, and this command is {ours}. Upgrade the older."
            )

    def get(self, path: str, **query: object) -> Any:
        return self._call("GET", path, params={name: value for name, value in query.items() if value is not None})

    def post(self, path: str, body: object = None, *, key: str | None = None) -> Any:
        return self._call("POST", path, json=body or {}, headers={"Idempotency-Key": key} if key else {})

    def items(self, path: str, **query: object) -> Iterator[Any]:
        """Every item of a list, page by page."""
        offset = 0
        while True:
            page = self.get(path, offset=offset, limit=1000, **query)
            yield from page["items"]
            offset += len(page["items"])
            if not page["items"] or offset >= page["count"]:
                return

    def _call(self, method: str, path: str, **options: Any) -> Any:
        import httpx

        try:
            response = self._client.request(method, path, **options)
        except httpx.TransportError as error:
            raise Unreachable(f"Cannot reach {self.address}: {str(error) or type(error).__name__}.") from None
        status = response.status_code
        if status in (429, 502, 503, 504):
            raise Unreachable(f"Cannot reach {self.address}: it answers {status} {response.reason_phrase}.")
        if response.next_request:
            raise self._stranger(f"redirects to {response.next_request.url.copy_with(query=None, userinfo=b'')}")
        try:
            answer = None if status == 204 else response.json()
            if response.is_success:
                return answer
            message, details = answer["error"]["message"], answer["error"]["details"]  # type: ignore[index]
        except (ValueError, KeyError, TypeError):
            raise self._stranger(f"answers {status}, and not as backfillwatch does") from None
        if status == 401 and not details:
            message = f"{self.address} does not know the token in {TOKEN}. It may have been revoked."
        raise Unreachable(message) if status == 500 else Refused(message, status)

    def _stranger(self, what: str) -> PlainError:
        return Unreachable(f"{self.address} {what}. Is that the address of backfillwatch's first page?")

    def deployment(self, name: str) -> Any:
        startup.require_name(name)
        known = {each["name"]: each for each in self.items("/deployments")}
        if name not in known:
            raise startup.unknown_deployment(name, list(known))
        return known[name]

    def note_if_idle(self, name: str) -> None:
        """The work has been accepted by now, so a failure here must not look like a refusal."""
        with suppress(PlainError):
            deployment = self.deployment(name)
            startup.note_unless_mirrored(deployment["mirrored_at"], is_stale=deployment["is_stale"])

    def work_on_plan(self, pk: int) -> None:
        """The local data may have no loops running."""
        if not self.address:
            from scheduler.loops import plan

            plan.step(pk)  # Unless a worker got there first.


def say(arguments: argparse.Namespace, *lines: str) -> None:
    """Prints lines for a person, unless the output is to be JSON."""
    if lines and getattr(arguments, "format", None) != "json":
        print(*lines, sep="\n", flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value))


def _answer_here(environ: dict[str, Any], start_response: Callable[..., object]) -> list[bytes]:
    """Calls a view without the middleware: whoever can read the data folder may do anything."""
    from django.contrib.auth.models import User
    from django.core.handlers.wsgi import WSGIRequest
    from django.urls import resolve

    from backfills.rights import Rights, Role, act_with

    request = WSGIRequest(environ)
    request.user = act_with(User(username=startup.shell_user()), Rights(Role.ADMIN))
    match = resolve(request.path_info)
    response = match.func(request, **match.kwargs)
    start_response(f"{response.status_code} {response.reason_phrase}", list(response.items()))
    return [response.content]
