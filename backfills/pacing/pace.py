"""The options that say when an ordered backfill may release a date, and when it is to stop."""

import re
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta, tzinfo
from typing import Any, NamedTuple

from backfills import wording
from backfills.errors import PlainError
from backfills.pacing.windows import Windows, parse_windows
from backfills.planning.dates import Miswritten, parse_span
from backfills.storage.stored_json import StoredJson

HIGHEST_COUNT = 10_000
USUAL_LAST = 20
LATEST_START = timedelta(days=366)
# Beyond this, windows are no longer counted one by one.
FARTHEST_END = timedelta(days=3660)
START_EXAMPLE = "Write it like 20:00 or tomorrow 02:00, or as a date with a time."
RATE_EXAMPLE = "Write it like 20% of the last 20."


class Rate(NamedTuple):
    """It is exceeded when over this share of the last so many runs have failed."""

    percent: int
    last: int

    def __str__(self) -> str:
        return f"{self.percent}% of the last {self.last}"


class Pace(StoredJson):
    start_at: datetime | None = None
    window: str = ""
    """As `Windows` writes itself, with its zone."""
    finish_in_window: bool = False
    try_first: int = 0
    yield_to_schedule: bool = False
    stop_rate: Rate | None = None

    @property
    def windows(self) -> Windows | None:
        return parse_windows(self.window) if self.window else None

    @property
    def given(self) -> list[str]:
        """The names of the options that are set."""
        return [name for name in FIELDS if getattr(self, name)]

    @property
    def of_a_reader(self) -> "Pace":
        """For the other DAGs of a chain. Those follow the root's trial as far as it feeds them."""
        return self.model_copy(update={"try_first": 0})

    def opens_at(self, now: datetime, takes: timedelta = timedelta()) -> datetime | None:
        """The first moment from `now` on at which so long a run may be released. None if no window is as long."""
        now, windows = max(now, self.start_at or now), self.windows
        if windows is None:
            return now
        needed = takes if self.finish_in_window else timedelta()
        if needed > windows.longest(now):
            return None
        return next(max(start, now) for start, end in windows.openings(now) if end - max(start, now) >= needed)

    def end_of(self, now: datetime, seconds: float, run_seconds: float = 0) -> datetime:
        """When so much work is done, of which each run takes `run_seconds`."""
        at, left, run = max(now, self.start_at or now), timedelta(seconds=seconds), timedelta(seconds=run_seconds)
        for start, end in self.windows.openings(at) if self.windows else ():
            at = max(start, at)
            # Runs that were released in a window either end within it, or work on beyond it.
            usable = end - at + (-run / 2 if self.finish_in_window else run / 2)
            if left <= usable or at - now > FARTHEST_END:
                break
            left -= max(usable, timedelta())
        return at + left

    def sentences(self) -> Iterator[str]:
        """What it comes to, for a plan, a page or a report."""
        if self.start_at:
            yield f"It starts at {wording.moment(self.start_at)}."
        if self.window:
            late = " None is released that would likely run past a window's end." * self.finish_in_window
            yield f"Dates are released only {self.window}.{late}"
        if self.try_first:
            yield f"It tries {wording.count(self.try_first, 'date')} first, and then asks."
        if self.yield_to_schedule:
            yield "It yields to the DAG's schedule, and to ordinary tasks that wait for its pools."
        if self.stop_rate:
            yield f"It stops when over {self.stop_rate} runs have failed."

    @property
    def summary(self) -> str:
        """The same in a few words."""
        parts = [
            self.start_at and f"from {wording.moment(self.start_at)}",
            self.window and f"{'within ' * self.finish_in_window}{self.window}",
            self.try_first and f"{self.try_first:,} first",
            self.yield_to_schedule and "yields",
            self.stop_rate and f"stops over {self.stop_rate}",
        ]
        return " · ".join(str(each) for each in parts if each) or "any time"

    def as_typed(self, zone: tzinfo) -> dict[str, str]:
        """The fields that give it again."""
        values = {name: getattr(self, name) for name in FIELDS}
        texts = {name: "yes" if value is True else str(value or "") for name, value in values.items()}
        return texts | {"start_at": self.start_at.astimezone(zone).isoformat(" ") if self.start_at else ""}


FIELDS = tuple(Pace.model_fields)


def read_pace(
    typed: Mapping[str, str], zone: tzinfo, now: datetime, before: Pace | None = None
) -> tuple[Pace, dict[str, str]]:
    """`before` with the fields that were typed, and the fault of each that cannot be read. A blank one is unset."""
    parsers: dict[str, Callable[[str], Any]] = {
        "start_at": lambda text: _start(text, zone, now),
        "window": lambda text: str(parse_windows(text, zone)),
        "try_first": _try_first,
        "stop_rate": _rate,
    }
    values, faults = {name: getattr(before or Pace(), name) for name in FIELDS}, {}
    for name in (each for each in FIELDS if each in typed):
        try:
            text = typed[name].replace("\0", "").strip()
            values[name] = parsers.get(name, bool)(text) if text else None
        except PlainError as error:
            faults[name] = str(error)
    if values["finish_in_window"] and not values["window"] and "window" not in faults:
        faults["finish_in_window"] = "Runs can be kept within a window only if there is one."
    return Pace(**{name: value for name, value in values.items() if value}), faults


def _start(text: str, zone: tzinfo, now: datetime) -> datetime:
    """A time of day alone is the next such time."""
    today = now.astimezone(zone).date()
    relative = re.fullmatch(
        r"(today|tonight|tomorrow)?,? ?(?:at )?(\d\d?(?::\d\d){1,2}(?: ?[ap]m)?|\d\d? ?[ap]m)", text.lower()
    )
    texts = [text]
    if relative:
        shifts = {None: (0, 1), "tomorrow": (1,)}.get(relative[1], (0,))
        clock = re.sub(r"^(\d+) ?([ap]m)", r"\1:00 \2", relative[2])
        texts = [f"{today + timedelta(days=shift)} {clock}" for shift in shifts]
    for each in texts:
        try:
            at = parse_span(each, zone).first
        except PlainError as error:
            fault = error.fault if isinstance(error, Miswritten) else error
            raise PlainError(f"The start cannot be read. {fault} {START_EXAMPLE}") from None
        if at - now > LATEST_START:
            raise PlainError(f"The start can be at most a year away. {START_EXAMPLE}")
        if at > now:
            return at
    raise PlainError(
        f"The start, {wording.moment(at)}, is in the past: it is now {wording.moment(now)}. {START_EXAMPLE}"
    )


def _try_first(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and int(text) <= HIGHEST_COUNT):
        raise PlainError(f"Try first must be a number of dates up to {HIGHEST_COUNT:,}, such as 3, not {text[:20]!r}.")
    return int(text)


def _rate(text: str) -> Rate:
    form = r"(?:over |> ?)?(\d{1,3}) ?%(?: ?(?:of|/) ?(?:the )?(?:last )?(\d{1,5})(?: runs| dates)?)?"
    if (match := re.fullmatch(form, " ".join(text.lower().split()))) is None:
        raise PlainError(f"{text[:40]!r} is not a failure rate. {RATE_EXAMPLE}")
    rate = Rate(int(match[1]), int(match[2] or USUAL_LAST))
    if rate.percent >= 100 or not 1 <= rate.last <= 1000:
        raise PlainError(f"A failure rate is under 100%, of the last 1 to 1,000 runs. {RATE_EXAMPLE}")
    return rate
