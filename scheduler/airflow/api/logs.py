"""Finds the one line of a task's log that says why it failed."""

import json
import re
from collections.abc import Iterable

LONGEST_LINE = 300
NO_ERROR = "No error line in its log"


def error_line(lines: Iterable[str]) -> str:
    """The error in a task's log of JSON lines: its last exception, or else its last message at level error."""
    exception = message = ""
    for line in lines:
        try:
            entry = json.loads(line)
            if details := entry.get("error_detail"):
                exception = f"{details[0]['exc_type']}: {details[0]['exc_value']}".removesuffix(": ")
            elif entry.get("level") in ("error", "critical"):
                message = str(entry["event"]).strip() or message
        except (AttributeError, LookupError, TypeError, ValueError):
            continue
    first_line = (exception or message).strip().partition("\n")[0]
    return re.sub(r"\x1b\[[0-9;]*m|[\x00-\x1f\x7f\ud800-\udfff]", "", first_line)[:LONGEST_LINE] or NO_ERROR
