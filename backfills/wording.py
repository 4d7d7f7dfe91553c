"""Numbers, times and lists as they read in a sentence."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta


def moment(at: datetime) -> str:
    """A time in UTC, to the second.

    Pages find this exact shape in stored text and show it in the reader's time zone.
    """
    return f"{at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def duration(span: timedelta) -> str:
    seconds = max(span.total_seconds(), 0)
    if seconds < 1:
        return "under 1 s"
    if seconds < 90:
        return f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    if minutes < 90:
        return f"{minutes} min"
    if minutes < 48 * 60:
        hours, rest = divmod(minutes, 60)
        return f"{hours} h {rest} min" if rest else f"{hours} h"
    return f"{round(minutes / (24 * 60))} days"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def stretches(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """First and last of each unbroken series."""
    found: list[tuple[int, int]] = []
    for number in sorted(set(numbers)):
        if found and found[-1][1] == number - 1:
            found[-1] = (found[-1][0], number)
        else:
            found.append((number, number))
    return found


def ranges(numbers: Iterable[int], most: int = 6) -> str:
    """Numbers as unbroken series. For example "1-20, 25"."""
    series = stretches(numbers)
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in series[:most])
    left_out = sum(last - first + 1 for first, last in series[most:])
    return f"{text} and {left_out:,} more" if left_out else text


def ordinals(numbers: Iterable[int]) -> str:
    distinct = set(numbers)
    return f"ordinal{'' if len(distinct) == 1 else 's'} {ranges(distinct)}"


def names(items: Sequence[str], most: int = 5) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def stop_rule(failure_limit: int) -> str:
    return f"stops after {count(failure_limit, 'failure')}" if failure_limit else "never stops"


def lower_first(text: str) -> str:
    """A sentence's opening, to go into the middle of another."""
    return text[:1].lower() + text[1:]
