"""Reads a task's log of JSON lines: why it failed, how it ends, and what a sensor waits for."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from backfills.progress.task_states import KILLED
from backfills.progress.wait_evidence import Awaited

LONGEST_LINE = 300
LINES_OF_THE_END = 25
NO_ERROR = "No error line in its log"
GONE = "Its log is gone"
_OUT_OF_MEMORY = "by SIGKILL, most likely for lack of memory"
# A shell reports SIGKILL as 137.
_COMMAND_KILLED = re.compile(r"exit code (-9|137)\b")
_POKE = re.compile(r"Poking for (?:.* in dag|DAG) '?([\w.-]+)'? on (\S+)")
_POKED_TASKS = re.compile(r"Poking for (?:tasks|task_group) (.*) in dag ")
_UNPRINTABLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x1f\x7f\ud800-\udfff]")


def error_line(lines: Iterable[str]) -> str:
    """The error in a log: the signal that ended it, or else its last exception or its last message at level error."""
    signal = exception = message = ""
    for entry in _entries(lines):
        if entry.get("signal_name"):
            signal = str(entry["signal_name"])
        elif raised := _exception(entry):
            exception = raised
        elif entry.get("level") in ("error", "critical"):
            message = str(entry.get("event", "")).strip() or message
    if signal and not (exception and signal != "SIGKILL"):
        return _printable(f"{KILLED} {_OUT_OF_MEMORY if signal == 'SIGKILL' else f'by {signal}'}")
    line = _printable((exception or message).strip().partition("\n")[0])
    return f"Its command was killed {_OUT_OF_MEMORY}" if _COMMAND_KILLED.search(line) else line or NO_ERROR


def ending(lines: Iterable[str]) -> list[str]:
    """The last lines of a log, as a person would read them."""
    texts = []
    for entry in _entries(lines):
        event = str(entry.get("event", ""))
        if not event.startswith(("::group::", "::endgroup::")):
            texts += f"{str(entry.get('level') or '').upper()} {event}".strip().splitlines()
            texts += _exception(entry).splitlines()
    return [_printable(text) for text in texts[-LINES_OF_THE_END:]]


def awaited(lines: Iterable[str]) -> Awaited | None:
    """What an ExternalTaskSensor last looked for. One that defers does not say."""
    pokes = list(filter(None, (_POKE.match(str(entry.get("event"))) for entry in _entries(lines))))
    with suppress(IndexError, OverflowError, ValueError):
        dag_id, dates = pokes[-1].groups()
        return Awaited(dag_id, [datetime.fromisoformat(each).astimezone(UTC) for each in dates.split(",")])
    return None


def awaited_tasks(lines: Iterable[str]) -> list[str]:
    """The tasks, or the group, that an ExternalTaskSensor last looked for. With none, it is the whole run."""
    pokes = [match[1] for entry in _entries(lines) if (match := _POKED_TASKS.match(str(entry.get("event"))))]
    return re.findall(r"'([\w.-]+)'", pokes[-1]) if pokes else []


def _entries(lines: Iterable[str]) -> Iterator[dict[str, Any]]:
    for line in lines:
        with suppress(ValueError):
            if isinstance(entry := json.loads(line), dict):
                yield entry


def _exception(entry: dict[str, Any]) -> str:
    try:
        details = entry["error_detail"][0]
        return f"{details['exc_type']}: {details['exc_value']}".removesuffix(": ")
    except (LookupError, TypeError):
        return ""


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub("", text)[:LONGEST_LINE]
