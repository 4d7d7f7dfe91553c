"""The run grid: a cell per ordinal, or per group of ordinals where there are too many to draw."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from html import escape
from typing import NamedTuple

from django.utils import timezone
from django.utils.safestring import SafeString, mark_safe

from backfills.models import Outline
from backfills.planning import preview
from backfills.planning.facts import Period, PlannedRun, Step
from backfills.planning.request import Mode
from backfills.progress.outcomes import Outcome
from backfills.progress.outlines import LETTERS
from backfills.storage.batches import batched
from dashboard.templatetags.dashboard import day_text

MOST_CELLS = 2000
ROOMY_UP_TO = 200
DRILL_DOWN_ORDINALS = 1000


class Cell(NamedTuple):
    ordinal: int
    look: str
    title: str
    date: str = ""
    link: str = ""
    is_flagged: bool = False
    is_selected: bool = False
    is_picked: bool = False


@dataclass(frozen=True)
class Grid:
    cells: Sequence[Cell]
    first: int = 1
    last: int = 0
    group_size: int = 1

    @property
    def is_roomy(self) -> bool:
        return len(self.cells) <= ROOMY_UP_TO

    @property
    def html(self) -> SafeString:
        """The grid's markup.

        Joined here, in the one place that escapes it: a template loop takes seven times as long.
        """
        rows = []
        for row in batched(self.cells, 25 if self.is_roomy else 50):
            label = f'<span class="row-label"><b>{row[0].ordinal}</b> {escape(row[0].date)}</span>'
            rows.append(f'<div class="grid-row">{label}<div class="cells">{"".join(map(_html, row))}</div></div>')
        return mark_safe("".join(rows))


def _html(cell: Cell) -> str:
    classes = (
        f"cell {cell.look}{' flagged' * cell.is_flagged}{' selected' * cell.is_selected}{' picked' * cell.is_picked}"
    )
    common = f'id="run-{cell.ordinal}" class="{escape(classes)}" title="{escape(cell.title)}"'
    if not cell.link:
        return f'<span {common} role="img"></span>'
    return f'<a {common} href="{escape(cell.link)}" tabindex="-1"></a>'


def grid_of(
    outline: Outline, first: int, last: int, flags: Mapping[int, str], selected: int | None, picked: Collection[int]
) -> Grid:
    """A backfill's grid. Ordinals `first` to `last`. `flags` names the finding that marks an ordinal."""
    backfill, size = outline.backfill, group_size(last - first + 1)
    if size > 1:
        return Grid(_groups(outline, first, last, size, flags), first, last, size)
    window = f"from={first}&to={last}&" if (first, last) != (1, backfill.total) else ""
    rows = backfill.runs.filter(ordinal__range=(first, last)).order_by("ordinal")
    cells = []
    for ordinal, date, key, outcome in rows.values_list("ordinal", "logical_date", "partition_key", "outcome"):
        name, flag = _name(date, key), flags.get(ordinal)
        title = f"{ordinal}: {name}, {Outcome(outcome).label}{f' ({flag})' if flag else ''}"
        cells.append(
            Cell(
                ordinal,
                outcome,
                title,
                name,
                f"?{window}run={ordinal}",
                bool(flag),
                ordinal == selected,
                ordinal in picked,
            )
        )
    return Grid(cells, first, last)


def group_size(ordinals: int, most_cells: int | None = None) -> int:
    """The smallest round number of ordinals per cell that keeps within so many cells, by default the grid's."""
    sizes = (step * 10**power for power in range(10) for step in (1, 2, 5))
    return int(next(size for size in sizes if ordinals <= size * (most_cells or MOST_CELLS)))


def window_around(ordinal: int, size: int = DRILL_DOWN_ORDINALS) -> tuple[int, int]:
    first = (ordinal - 1) // size * size + 1
    return first, first + size - 1


def _groups(outline: Outline, first: int, last: int, size: int, flags: Mapping[int, str]) -> list[Cell]:
    row_starts = outline.backfill.runs.filter(ordinal__in=range(first, last + 1, size * 50))
    dates = {row[0]: _name(*row[1:]) for row in row_starts.values_list("ordinal", "logical_date", "partition_key")}
    flagged = {(ordinal - first) // size for ordinal in flags if first <= ordinal <= last}

    kinds = [(LETTERS[each], each.value, each.label) for each in Outcome if LETTERS[each] in outline.letters]
    cells = []
    for group, start in enumerate(range(first, last + 1, size)):
        end = min(start + size - 1, last)
        letters = outline.letters[start - 1 : end]
        worst_first = [(name, f"{letters.count(letter)} {label}") for letter, name, label in kinds if letter in letters]
        if not worst_first:
            continue
        title = f"{start}-{end}: {', '.join(told for _, told in worst_first)}{' (flagged)' * (group in flagged)}"
        link = "?from={}&to={}".format(*window_around(start, max(size, DRILL_DOWN_ORDINALS)))
        cells.append(Cell(start, worst_first[0][0], title, dates.get(start, ""), link, group in flagged))
    return cells


def _name(logical_date: datetime | None, partition_key: str) -> str:
    return partition_key or day_text(logical_date)


def period_name(period: Period, zone: tzinfo) -> str:
    with timezone.override(zone):
        return _name(period.date, period.partition_key)


def preview_of(runs: Sequence[PlannedRun], zone: tzinfo | None = None, mode: Mode = Mode.NATIVE) -> Grid:
    """A plan in the same grid. A group shows a re-run if it has one, since that overwrites something."""
    size, cells, zone = group_size(len(runs)), [], zone or timezone.get_current_timezone()
    for index, group in enumerate(batched(runs, size)):
        ordinal, period = index * size + 1, group[0].period
        name, ds = period_name(period, zone), f" (ds {period.ds})" * preview.has_other_ds(period, zone)
        tally = Counter(preview.label(run, mode) for run in group)
        told = next(iter(tally)) if size == 1 else ", ".join(f"{number} {label}" for label, number in tally.items())
        step = next(step for step in Step if any(run.step == step for run in group))
        cells.append(Cell(ordinal, step, f"{ordinal}: {name}{ds}, {told}", name))
    return Grid(cells, 1, len(runs), size)
