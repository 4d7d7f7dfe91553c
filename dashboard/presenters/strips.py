"""A chain's backfills as strips on one axis of logical dates, and the panel of one date."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from typing import NamedTuple

from django.db.models import QuerySet

from backfills import wording
from backfills.date_names import name_dates
from backfills.linking.inputs import broken, unmet
from backfills.models import Backfill, BackfillRun, Need, TriggeredRun
from backfills.planning.timetable import from_summary
from backfills.progress.outcomes import Outcome
from backfills.storage import bulk

MOST_COLUMNS = 100
MOST_LABELS = 7
_RANKS = {outcome.value: rank for rank, outcome in enumerate(Outcome)}
_ROUND = (1, 2, 3, 6, 12, 24, 48)
_YEAR = timedelta(days=364)

Row = tuple[datetime, str, int]
"""A logical date, its outcome and the id of its `BackfillRun`."""


class Cell(NamedTuple):
    columns: int
    pk: int = 0
    """That of the worst of its dates. A gap has none."""
    outcome: str = ""
    title: str = ""
    is_selected: bool = False
    is_input: bool = False


class Strips(NamedTuple):
    columns: int
    labels: list[tuple[int, datetime]]
    """Each with the number of columns that it heads."""
    strips: list[tuple[Backfill, list[Cell]]]
    is_grouped: bool


class Group(NamedTuple):
    """Dates of one DAG that have one outcome."""

    dag_id: str
    dates: str
    outcome: str


class Panel(NamedTuple):
    run: BackfillRun
    date: str
    sentence: str
    inputs: list[Group]
    readers: list[Group]
    triggered: list[TriggeredRun]


def strips_of(members: Sequence[Backfill], picked: BackfillRun | None) -> Strips:
    """A date reaches to where the next of its schedule would begin, so that a day lies over its hours."""
    rows = {
        each: sorted(bulk.select(each.runs.all(), "logical_date", "outcome", "pk")) for each in members if each.total
    }
    rows = {each: found for each, found in rows.items() if found}
    if not rows:
        return Strips(1, [], [], False)
    widths = {each: _period(each, found) for each, found in rows.items()}
    finest = min(widths, key=widths.__getitem__)
    unit, first, last = widths[finest], rows[finest][0][0], rows[finest][-1][0] + widths[finest]
    # Of a longer period at either end only a part is shown, or a week would squeeze its few hours into a corner.
    margin = unit * math.ceil((last - first) / unit / 4)
    first -= unit * math.ceil(
        (first - min(rows[each][0][0] + max(widths[each] - margin, timedelta()) for each in rows)) / unit
    )
    length = max(rows[each][-1][0] + min(widths[each], margin) for each in rows) - first
    step = unit * math.ceil(length / unit / MOST_COLUMNS)
    columns = math.ceil(length / step)
    inputs = set(picked.needs.values_list("input", flat=True)) if picked else set()
    strips = []
    for backfill, found in rows.items():
        groups = defaultdict(list)
        for row in found:
            groups[max((row[0] - first) // step, 0)].append(row)
        ends = {start: round((group[-1][0] + widths[backfill] - first) / step) for start, group in groups.items()}
        strips.append((backfill, list(_cells(backfill, groups, ends, columns, picked.pk if picked else None, inputs))))
    every = math.ceil(columns / MOST_LABELS)
    every = next((each for each in _ROUND if each >= every), every) if step == timedelta(hours=1) else every
    starts = range(0, max(columns - every, 0) + 1, every)  # A short rest has no room for a label of its own.
    labels = [(end - at, first + at * step) for at, end in pairwise([*starts, columns])]
    return Strips(columns, labels, strips, step > unit)


def _period(backfill: Backfill, rows: Sequence[Row]) -> timedelta:
    gaps = [later[0] - earlier[0] for earlier, later in pairwise(rows[:1000])]
    if timetable := backfill.dag.definition.timetable or from_summary(backfill.dag.schedule):
        start = rows[0][0]
        gaps.append(_YEAR / max(timetable.roughly_count(start, start + _YEAR) - 1, 1))
    return max(min(gaps, default=timedelta(days=1)), timedelta(seconds=1))


def _cells(
    backfill: Backfill,
    groups: dict[int, list[Row]],
    ends: dict[int, int],
    columns: int,
    picked: int | None,
    inputs: Collection[int],
) -> Iterator[Cell]:
    reached, zone = 0, backfill.dag.zone
    for start, following in pairwise([*groups, columns]):
        if start > reached:
            yield Cell(start - reached)
        group, reached = groups[start], min(max(ends[start], start + 1), following)
        _, outcome, pk = min(group, key=lambda row: _RANKS[row[1]])
        dates = " to ".join(name_dates([date], zone) for date in dict.fromkeys([group[0][0], group[-1][0]]))
        title = f"{backfill.dag.name}, {dates}: {'the worst is ' * (len(group) > 1)}{Outcome(outcome).label}"
        pks = {row[2] for row in group}
        yield Cell(reached - start, pk, outcome, title, picked in pks, not pks.isdisjoint(inputs))
    if reached < columns:
        yield Cell(columns - reached)


def panel_of(run: BackfillRun) -> Panel:
    awaited, sentence = unmet().filter(waiter=run).count(), ""
    if run.outcome == Outcome.WAITING:
        sentence = f"It waits for {awaited:,} of its {wording.count(run.needs.count(), 'input')}."
        if broken().filter(waiter=run).exists():
            sentence = "It is held, because an input did not succeed."
        elif not awaited:
            wait = run.backfill.wait
            sentence = f"It waits for no input. {wait.sentence if wait else ''}".strip()
    date = run.backfill.dates_of([run.ordinal])
    return Panel(
        run,
        date,
        sentence,
        _groups(run.needs.all(), "input"),
        _groups(run.needed_by.all(), "waiter"),
        list(run.triggered_runs.all()),
    )


def _groups(needs: QuerySet[Need], end: str) -> list[Group]:
    found: dict[tuple[int, str], list[int]] = defaultdict(list)
    for pk, outcome, ordinal in needs.values_list(f"{end}__backfill", f"{end}__outcome", f"{end}__ordinal"):
        found[pk, outcome].append(ordinal)
    backfills = Backfill.objects.select_related("dag").in_bulk({pk for pk, _ in found})
    in_order = sorted(found, key=lambda key: (_RANKS[key[1]], key[0]))
    return [
        Group(backfills[pk].dag.name, backfills[pk].dates_of(found[pk, outcome]), outcome) for pk, outcome in in_order
    ]
