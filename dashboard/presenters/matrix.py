"""Tasks by dates: a row per task or folded group, and a cell per ordinal or per stretch of them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import NamedTuple
from urllib.parse import quote, urlencode

from django.utils.safestring import SafeString, mark_safe

from backfills import wording
from backfills.models import Backfill
from backfills.progress.task_matrix import TaskMatrix
from backfills.progress.task_states import TaskState
from backfills.storage.bulk import Among
from dashboard.presenters.grid import group_size
from dashboard.templatetags.dashboard import day_text

MOST_COLUMNS = 50
# With more rows than this, those with nothing to tell are folded into one.
FEW_ROWS = 12
MOST_TELLING_ROWS = 25
MOST_DATES_NAMED = 500
EVERY_ROW = "*"
# The states that a row's label tells of, and that keep it out of the fold.
_TOLD = (
    *(TaskState.FAILED, TaskState.TIMED_OUT, TaskState.RETRYING, TaskState.RUNNING),
    *(TaskState.WAITING, TaskState.RETRIED, TaskState.SKIPPED, TaskState.KEPT),
)
_NAMED = (TaskState.FAILED, TaskState.TIMED_OUT)


class Choice(NamedTuple):
    """What the page's address says of the matrix."""

    first: int
    last: int
    ordinal: int | None
    task_id: str
    opened: frozenset[str]
    """The groups that are unfolded. `EVERY_ROW` unfolds the uneventful rows."""


@dataclass(frozen=True)
class Row:
    name: str
    task_ids: Sequence[str]
    depth: int = 0
    group: str = ""
    """What to add to the address to unfold it, if it stands for many tasks."""
    is_open: bool = False


class Drawn(NamedTuple):
    row: Row
    told: str
    is_trouble: bool
    toggle: str
    cells: SafeString


@dataclass(frozen=True)
class Matrix:
    rows: list[Drawn]
    headings: list[str]
    """For each column its date, or nothing where the one before needs the room."""
    legend: list[TaskState]
    first: int
    last: int
    group_size: int
    fold_link: str
    """Folds the uneventful rows again, once they have been unfolded."""


def matrix_of(backfill: Backfill, tasks: TaskMatrix, choice: Choice) -> Matrix | None:
    if not tasks.rows:
        return None
    first, last = choice.first, choice.last
    if choice.task_id and choice.ordinal and last - first >= MOST_COLUMNS:
        first = (choice.ordinal - 1) // MOST_COLUMNS * MOST_COLUMNS + 1
        last = min(first + MOST_COLUMNS - 1, backfill.total)
    drawing = _Drawing(backfill, tasks, choice, first, last)
    labelled = drawing.starts[:-3][:: 5 if len(drawing.starts) <= MOST_COLUMNS / 2 else 10] or [first]
    rows = list(drawing.rows())
    return Matrix(
        rows=[drawing.draw(row) for row in drawing.folded(rows)],
        headings=[drawing.dates.get(start, "") * (start in labelled) for start in drawing.starts],
        legend=[state for state in TaskState if any(state in each for each in drawing.states.values())],
        first=first,
        last=last,
        group_size=drawing.size,
        fold_link=drawing.toggle(EVERY_ROW) if EVERY_ROW in choice.opened and len(rows) > FEW_ROWS else "",
    )


class _Drawing:
    def __init__(self, backfill: Backfill, tasks: TaskMatrix, choice: Choice, first: int, last: int) -> None:
        self.backfill, self.tasks, self.choice, self.last = backfill, tasks, choice, last
        self.graph = backfill.dag.definition.graph
        self.size = group_size(last - first + 1, MOST_COLUMNS)
        self.starts = range(first, last + 1, self.size)
        self.states = {task_id: [state for state in TaskState if state in row] for task_id, row in tasks.rows.items()}
        runs = backfill.runs.filter(Among("ordinal", self.starts)).values_list(
            "ordinal", "partition_key", "logical_date"
        )
        self.dates = {ordinal: key or day_text(date) for ordinal, key, date in runs}
        is_zoomed = (choice.first, choice.last) != (1, backfill.total)
        self._window = {"from": choice.first, "to": choice.last} if is_zoomed else {}

    def rows(self, task_ids: Sequence[str] | None = None, depth: int = 0) -> Iterator[Row]:
        """In dependency order. A group stands where its first task would."""
        members: dict[tuple[str, str], list[str]] = {}
        for task_id in self.graph.in_order(self.tasks.rows) if task_ids is None else task_ids:
            groups = self.graph[task_id].groups
            members.setdefault((groups[depth], "") if depth < len(groups) else ("", task_id), []).append(task_id)
        for (group, _), inside in members.items():
            if len(inside) == 1:
                yield Row(inside[0], inside, depth)
                continue
            is_open = group in self.choice.opened
            yield Row(group, inside, depth, group, is_open)
            yield from self.rows(inside, depth + 1) if is_open else ()

    def folded(self, rows: list[Row]) -> list[Row]:
        if len(rows) <= FEW_ROWS or EVERY_ROW in self.choice.opened:
            return rows
        told = [(_TOLD.index(state), number) for number, row in enumerate(rows) if (state := self._told(row))]
        shown = {number for _, number in sorted(told)[:MOST_TELLING_ROWS]}
        shown |= {number for number, row in enumerate(rows) if row.depth or row.is_open}
        rest = [task_id for number, row in enumerate(rows) if number not in shown for task_id in row.task_ids]
        name = wording.count(len(rest), "other task" if shown else "task")
        return [*(rows[number] for number in sorted(shown)), *[Row(name, rest, group=EVERY_ROW)] * bool(rest)]

    def _told(self, row: Row) -> TaskState | None:
        return next((state for state in _TOLD if any(state in self.states[each] for each in row.task_ids)), None)

    def draw(self, row: Row) -> Drawn:
        told, state = "", None if row.is_open else self._told(row)
        if state:
            which = [task_id for task_id in row.task_ids if state in self.states[task_id]]
            ordinals = {ordinal for task_id in which for ordinal in self.tasks.ordinals(task_id, state)}
            subject = wording.names(which, 2) if row.group else ""
            told = f"{subject} {state.label} on {wording.count(len(ordinals), 'date')}".strip()
            if state in _NAMED and len(ordinals) <= MOST_DATES_NAMED:
                told += f": {self.backfill.date_names(ordinals).briefly(ordinals)}"
        cells = "".join(self._cell(row, start) for start in self.starts)
        return Drawn(row, told, state in _NAMED, self.toggle(row.group) if row.group else "", mark_safe(cells))

    def toggle(self, group: str) -> str:
        return self._link(self.choice.opened ^ {group})

    def _link(self, opened: Collection[str]) -> str:
        return f"?{urlencode({**self._window, 'open': sorted(opened)}, doseq=True)}"

    @cached_property
    def _cell_link(self) -> str:
        return escape(f"{self._link(self.choice.opened)}&".replace("?&", "?"))

    def _cell(self, row: Row, start: int) -> str:
        """Joined here, in the one place that escapes it, as the grid's cells are. It opens its worst task and date."""
        end, letters = min(start + self.size - 1, self.last), self.tasks.rows
        found = (
            (state, task_id, position + 1)
            for state in TaskState
            for task_id in row.task_ids
            if state in self.states[task_id] and (position := letters[task_id].find(state, start - 1, end)) >= 0
        )
        state, task_id, ordinal = next(found, (None, row.task_ids[0], start))
        when = (
            self.dates.get(start, "") if start == end else f"{end - start + 1} dates from {self.dates.get(start, '')}"
        )
        share = f" on {letters[task_id].count(state, start - 1, end)}" if state and start < end else ""
        title = f"{task_id if state else row.name}, {when}: {state.label if state else 'nothing yet'}{share}"
        is_selected = self.choice.task_id in row.task_ids and start <= (self.choice.ordinal or 0) <= end
        look = f"cell task {state.code if state else 'blank'}{' selected' * (is_selected and not row.is_open)}"
        link = f"{self._cell_link}run={ordinal}&amp;task={quote(task_id, safe='')}"
        return f'<a class="{look}" href="{link}" title="{escape(title)}" tabindex="-1"></a>'
