"""The `backfillwatch` command. Errors are plain lines on standard error, with exit status 2."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from backfills.errors import PlainError
from dashboard.cli import (
    backup,
    cancel,
    check,
    connect,
    create,
    go_on,
    link,
    listing,
    move,
    never_rerun,
    pace,
    pause,
    prepare,
    prune,
    repair,
    report,
    reseal,
    resume,
    retry,
    server,
    status,
    subscribe,
    sync,
    up,
)
from dashboard.cli.startup import choose_settings
from dashboard.runtime import disk

# Each module has `describe(parser)` and `run(arguments)`. Models are imported only inside `run`, once
# Django is set up, and `check --database` never sets it up. So is all else that would make --help slow.
COMMANDS = {
    "up": up,
    "connect": connect,
    "sync": sync,
    "check": check,
    "create": create,
    "list": listing,
    "status": status,
    "pause": pause,
    "resume": resume,
    "retry": retry,
    "pace": pace,
    "continue": go_on,
    "cancel": cancel,
    "never-rerun": never_rerun,
    "link": link,
    "repair": repair,
    "report": report,
    "subscribe": subscribe,
    "prepare": prepare,
    "prune": prune,
    "backup": backup,
    "move": move,
    "reseal": reseal,
}
BY_SERVER = ("create", "list", "status", "pause", "resume", "retry", "pace", "continue", "cancel", "link", "report")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments"):
            # A stray word is often the second half of an unquoted address, password included.
            flags = [word.partition("=")[0] for word in message.split() if word.startswith("--")]
            message = f"unknown option {' '.join(flags)}" if flags else "too many arguments; quote any with spaces"
        elif message.startswith("the following arguments are required"):
            # Only the last is named as missing, though it is often the first that was left out.
            words = [each for each in self._actions if each.required and not each.option_strings]
            if len(words) > 1:
                order = ", ".join(f"{each.metavar}{f' ({each.help})' * bool(each.help)}" for each in words)
                message += f". It takes, in this order: {order}"
        message = re.sub(r"[\w+]+://[^']*", "…", message)
        raise PlainError(f"{message} (see {self.prog} --help)")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version

        print(version("backfillwatch"))
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="backfillwatch", description="Watch the backfills of Apache Airflow 3.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    parser.add_argument(
        "--server", metavar="URL", help=f"as {server.SERVER}: use that backfillwatch, and store nothing"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        module.describe(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    commands.add_parser("manage", help="Run one of Django's commands, such as changepassword.")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["manage"]:
            return _manage(words[1:])
        if words[:1] == ["check"] and "--deploy" in words:
            return _manage(words)
        arguments = _parser().parse_args(words)
        if server.address_in(arguments) and not (arguments.command in BY_SERVER or _stores_nothing(arguments)):
            raise PlainError(
                f"{arguments.command} works only on the local data. Run it on the server, without {server.SERVER}."
            )
        exit_status: int = COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except PlainError as error:
        print(f"backfillwatch: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Python would otherwise fail once more, flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    except Exception as error:
        # Status 1 means "there are findings", so a crash must not end with it.
        if os.environ.get("BACKFILLWATCH_TRACEBACK"):
            raise
        first_line = str(error).partition("\n")[0]
        print(f"backfillwatch: {disk.problem(error) or f'{type(error).__name__}: {first_line}'}", file=sys.stderr)
        return 2
    return exit_status


def _stores_nothing(arguments: argparse.Namespace) -> bool:
    return bool(arguments.command == "check" and arguments.database)


def _manage(words: list[str]) -> int:
    from django.core.management import execute_from_command_line

    choose_settings()
    execute_from_command_line(["backfillwatch manage", *words])
    return 0
