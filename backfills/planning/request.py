"""A request for a backfill. The page, the command line and a stored plan all hold it as typed text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, tzinfo
from enum import StrEnum
from typing import Any, TypeVar

from backfills import wording
from backfills.errors import PlainError
from backfills.pacing import pace as pacing
from backfills.pacing.pace import Pace
from backfills.planning.conf import parse_conf
from backfills.planning.date_list import DateList, read_list
from backfills.planning.dates import Span, parse_span, parse_zone
from backfills.planning.facts import PlanIssue
from backfills.planning.mode_choice import KnownDag, choose
from backfills.planning.selection import Selection, parse_names

Value = TypeVar("Value")

DEFAULT_CAP = 10
HIGHEST_COUNT = 10_000
LONGEST_NOTE = 1000
MOST_CHAINED_DAGS = 50
REPROCESS = ("none", "failed", "completed")
FIELDS = (
    *("dag", "mode", "from_date", "to_date", "dates", "zone", "direction", "max_active_runs", "reprocess"),
    *("conf", "run_on_latest", "stop_after_failures", "use_all_slots", "note"),
    *("tasks", "downstream_tasks", "except_tasks", "overrule_never_rerun"),
    *("with_downstream", "with_dags", "with_missing_upstream", "queue"),
    *pacing.FIELDS,
)
# The fields that hold names of tasks or of DAGs.
NAME_FIELDS = ("tasks", "except_tasks", "overrule_never_rerun", "with_dags")
# As a mode, it leaves the choice between native and ordered to `mode_choice`.
AUTOMATIC = "auto"
# `run_on_latest` as it is typed, and back. None leaves the version to Airflow.
ON_LATEST = {"": None, "yes": True, "no": False}
TYPED_ON_LATEST = {choice: text for text, choice in ON_LATEST.items()}


class Mode(StrEnum):
    NATIVE = "native"
    ORDERED = "ordered"
    MARK_SUCCESS = "mark_success"


class Blocked(PlainError):
    def __init__(self, *blockers: PlanIssue, warnings: Sequence[PlanIssue] = ()) -> None:
        super().__init__("\n".join(blocker.text for blocker in blockers))
        self.blockers, self.warnings = list(blockers), list(warnings)


@dataclass(frozen=True)
class Request:
    dag_id: str
    mode: Mode
    first: datetime
    last: datetime
    dates: list[Span]
    """If not empty, only these dates between `first` and `last`."""
    zone: tzinfo
    is_reversed: bool
    cap: int
    reprocess: str
    conf: dict[str, Any]
    run_on_latest: bool | None
    stop_after_failures: int | None
    use_all_slots: bool
    note: str
    left_out: Sequence[str] = ()
    """Sentences on how the list was read, and on what was left out of it."""
    typed: Mapping[str, str] = field(default_factory=dict)
    selection: Selection = Selection()  # noqa: RUF009
    overruled: Sequence[str] = ()
    """The tasks marked "never re-run" that are to run all the same."""
    mode_reason: str = ""
    """Why it has its mode, if that was chosen for it."""
    with_downstream: bool = False
    with_dags: Sequence[str] = ()
    with_missing_upstream: bool = False
    pace: Pace = field(default_factory=Pace)
    queue: bool = False
    """Whether it is to wait for its DAG, if that is not free."""
    is_member: bool = False
    """A chain has worked it out for one of its DAGs. A date that has no run then gets a whole one."""

    @property
    def is_chain(self) -> bool:
        return bool(self.with_downstream or self.with_dags or self.with_missing_upstream or self.is_member)

    @property
    def spans(self) -> list[Span]:
        """The times that it names, by its list or by its range."""
        return self.dates or [Span(self.first, self.last)]

    @property
    def failure_limit(self) -> int:
        """How many failures stop the backfill. 0 means no limit, and only an ordered one has any."""
        if self.mode != Mode.ORDERED:
            return 0
        # In a chain, a failure holds the dates that need it and no others.
        usual = int(self.cap == 1 and not (self.is_chain or self.pace.stop_rate))
        return usual if self.stop_after_failures is None else self.stop_after_failures

    def read_in(self, zone: tzinfo, now: datetime) -> "Request | None":
        """What the same text asks for in another zone. None if it is refused there."""
        if str(zone) == str(self.zone):
            return self
        try:
            return parse_request({**self.typed, "zone": str(zone), "mode": self.mode}, now)
        except Blocked:
            return None

    def describe(self, dates: Sequence[datetime]) -> str:
        if not dates:
            return "no date"
        first, last = self.show(min(dates)), self.show(max(dates))
        return f"{wording.count(len(dates), 'date')} ({first if first == last else f'{first} to {last}'})"

    def show(self, at: datetime) -> str:
        """A time in the request's zone, in a form that may be typed back in."""
        local = at.astimezone(self.zone)
        text = local.isoformat(" ", "auto" if local.second or local.microsecond else "minutes")
        return text.replace("+00:00", " UTC")


def parse_cap(text: str) -> int:
    return _count(text, "Max active runs", least=1, why=" Below 1, no run would ever start.")


def parse_failure_limit(text: str) -> int:
    return _count(text, "Stop after failures", least=0)


def _count(text: str, name: str, *, least: int, why: str = "") -> int:
    digits = text.strip()
    if not (digits.isdecimal() and len(digits) < 10 and least <= int(digits) <= HIGHEST_COUNT):
        raise PlainError(f"{name} must be a whole number from {least} to {HIGHEST_COUNT:,}, not {digits[:20]!r}.{why}")
    return int(digits)


def _choice(text: str, name: str, *options: str) -> str:
    """The first option is the default."""
    if (chosen := text.strip() or options[0]) in options:
        return chosen
    raise PlainError(f"{name} must be one of {', '.join(filter(None, options))}, not {chosen[:20]!r}.")


def _text(text: str, name: str, longest: int) -> str:
    if "\0" in text or len(text.strip()) > longest:
        raise PlainError(f"{name} must be plain text of at most {longest:,} characters.")
    return text.strip()


def _dag_names(text: str) -> list[str]:
    if len(names := parse_names(text)) >= MOST_CHAINED_DAGS:
        raise PlainError(f"That is {len(names) + 1:,} DAGs; a chain can have {MOST_CHAINED_DAGS}.")
    return names


def parse_request(typed: Mapping[str, str], now: datetime, dag: KnownDag | None = None) -> Request:
    """Read a request from its typed fields. Raises Blocked with every fault that can be seen without asking Airflow."""
    request, blockers = read_request(typed, now, dag or KnownDag())
    if blockers:
        raise Blocked(*blockers)
    return request


def read_request(typed: Mapping[str, str], now: datetime, dag: KnownDag) -> tuple[Request, list[PlanIssue]]:
    """As much of a request as can be read, with stand-ins for the rest, and its faults."""
    blockers: list[PlanIssue] = []

    def read(field: str, parse: Callable[[str], Value], fallback: Value) -> Value:
        try:
            return parse(typed.get(field, ""))
        except PlainError as error:
            blockers.append(PlanIssue(f"bad_{field}", field, str(error)))
            return fallback

    dag_id = read("dag", lambda text: _text(text, "A DAG id", 250), "?")
    if not dag_id:
        blockers.append(PlanIssue("bad_dag", "dag", "Choose a DAG."))
    mode = read("mode", lambda text: _choice(text, "The mode", "", *Mode, AUTOMATIC), "")
    selection = Selection(
        read("tasks", parse_names, []), bool(typed.get("downstream_tasks")), read("except_tasks", parse_names, [])
    )
    usual_reprocess = "completed" if selection.tasks else "none"
    zone, unknown = read("zone", parse_zone, parse_zone("UTC")), Span(now, now)
    if typed.get("dates", "").strip():
        dates, left_out = read("dates", lambda text: read_list(text, zone, now), DateList([unknown], []))
        first, last = dates[0].first, max(span.last for span in dates)
    else:
        dates, left_out = [], []
        first = read("from_date", lambda text: parse_span(text, zone), unknown).first
        last = read("to_date", lambda text: parse_span(text, zone), unknown).last
    has_range = not any(blocker.field in ("zone", "dates", "from_date", "to_date") for blocker in blockers)

    pace, faults = pacing.read_pace(typed, zone, now)
    blockers += [PlanIssue(f"bad_{name}", name, text) for name, text in faults.items()]
    latest = read("run_on_latest", lambda text: _choice(text, "Run on latest version", *ON_LATEST), "")
    request = Request(
        dag_id=dag_id,
        mode=Mode.NATIVE if mode in ("", AUTOMATIC) else Mode(mode),
        first=first,
        last=last,
        dates=dates,
        zone=zone,
        is_reversed=read("direction", lambda t: _choice(t, "The direction", "forward", "reverse"), "") == "reverse",
        cap=read("max_active_runs", lambda text: parse_cap(text) if text.strip() else DEFAULT_CAP, 1),
        reprocess=read(
            "reprocess", lambda text: _choice(text.strip() or usual_reprocess, "Reprocess", *REPROCESS), "none"
        ),
        conf=read("conf", parse_conf, {}),
        run_on_latest=ON_LATEST[latest],
        stop_after_failures=read(
            "stop_after_failures",
            lambda t: parse_failure_limit(t) if t.strip() else None,
            None,
        ),
        use_all_slots=bool(typed.get("use_all_slots")),
        note=read("note", lambda text: _text(text, "The note", LONGEST_NOTE), ""),
        left_out=left_out,
        typed=typed,
        selection=selection,
        overruled=read("overrule_never_rerun", parse_names, []),
        with_downstream=bool(typed.get("with_downstream")),
        with_dags=read("with_dags", _dag_names, []),
        with_missing_upstream=bool(typed.get("with_missing_upstream")),
        pace=pace,
        queue=bool(typed.get("queue")),
    )
    if mode in ("", AUTOMATIC):
        is_ordered, reason = choose(request, dag, only_if_needed=not mode)
        request = replace(request, mode=Mode.ORDERED if is_ordered else Mode.NATIVE, mode_reason=reason)
    blockers += _range_blockers(request, now) if has_range else []
    return request, blockers + _mode_blockers(request, typed)


def _range_blockers(request: Request, now: datetime) -> list[PlanIssue]:
    if request.first > request.last:
        first, last = request.show(request.first), request.show(request.last.replace(second=0, microsecond=0))
        text = f"From ({first}) is after to ({last}). Swap them; to run the newest first, choose reverse."
        return [PlanIssue("reversed_range", "from_date", text)]
    if request.first >= now:
        text = (
            f"The whole range, from {request.show(request.first)}, is in the future: it is now "
            f"{wording.moment(now)}. Choose past dates; the scheduler runs future ones."
        )
        return [PlanIssue("future_range", "dates" if request.dates else "from_date", text)]
    return []


def _mode_blockers(request: Request, typed: Mapping[str, str]) -> list[PlanIssue]:
    found = []
    if request.dates and (typed.get("from_date", "").strip() or typed.get("to_date", "").strip()):
        found.append(PlanIssue("list_and_range", "dates", "Give a list of dates or a range, not both."))
    if request.mode != Mode.ORDERED:
        if request.dates:
            text = "Only an ordered backfill takes a list of dates. In this mode, give a range in its place."
            found.append(PlanIssue("needs_ordered", "dates", text))
        if request.stop_after_failures:
            text = "Only an ordered backfill can stop after failures."
            found.append(PlanIssue("needs_ordered", "stop_after_failures", text))
        if request.selection.is_partial:
            text = "Only an ordered backfill can run some tasks and not others. Choose ordered, or every task."
            found.append(PlanIssue("needs_ordered", "tasks", text))
        for name in request.pace.given:
            text = "Only an ordered backfill can be paced, since Airflow starts a native one's runs. Choose ordered."
            found.append(PlanIssue("needs_ordered", name, text))
        if request.is_chain:
            text = "Only an ordered backfill can take other DAGs along. Choose ordered, or leave them out."
            found.append(PlanIssue("needs_ordered", "with_dags", text))
    if request.selection.with_downstream and not request.selection.tasks:
        found.append(PlanIssue("no_tasks", "tasks", "Choose the tasks whose downstream tasks are to run too."))
    return found
