"""Stores the tasks of a backfill's ordinals, and reads them back as a matrix."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from operator import add, sub
from typing import NamedTuple

from backfills.models import Backfill, TaskBlock, TaskColumn
from backfills.progress.task_matrix import UNREAD, RunState, TaskMatrix
from backfills.progress.task_states import TaskCell, TimeSpent
from backfills.storage import bulk
from backfills.storage.bulk import AmongPairs

# Stored blocks are numbered by it, so it cannot change.
BLOCK = 500

Place = tuple[int, int]
"""A backfill's id, and one of its ordinals."""


class Column(NamedTuple):
    """One ordinal as it has just been read."""

    run: RunState
    cells: Mapping[str, TaskCell] | None
    """None for a run that is no longer the backfill's, whose tasks stay as they were."""
    seconds: int | None = None
    bundle_version: str = ""


def matrix_of(backfill: Backfill) -> TaskMatrix:
    blocks = {block.number: block for block in backfill.task_blocks.all()}
    in_order = [blocks.get(number) or _new_block(backfill.pk, number) for number in range(max(blocks, default=-1) + 1)]
    task_ids = sorted({task_id for block in in_order for task_id in block.rows})
    blank, spent = UNREAD * BLOCK, defaultdict(list)
    for block in in_order:
        for task_id, times in block.spent.items():
            spent[task_id].append(times)
    return TaskMatrix(
        runs="".join(block.runs for block in in_order),
        rows={task_id: "".join(block.rows.get(task_id, blank) for block in in_order) for task_id in task_ids},
        seconds=[seconds for block in in_order for seconds in block.seconds],
        spent={task_id: TimeSpent(*map(sum, zip(*spent[task_id], strict=False))) for task_id in task_ids},
    )


def forget(backfill: Backfill) -> None:
    """Drop a backfill's tasks and have them read again, since its ordinals have changed their meaning."""
    backfill.task_columns.all().delete()
    backfill.task_blocks.all().delete()
    Backfill.objects.filter(pk=backfill.pk).update(tasks_read_upto=0, repeats_read_upto=0)


class Update:
    """Works out what some new columns change. Only the mirror writes these rows, so it needs no lock until `save`."""

    def __init__(self, columns: Mapping[Place, Column]) -> None:
        rows = TaskColumn.objects.filter(AmongPairs(("backfill", "ordinal"), list(columns)))
        stored = {(row.backfill_id, row.ordinal): row for row in rows}
        numbers = {(pk, (ordinal - 1) // BLOCK) for pk, ordinal in columns}
        found = TaskBlock.objects.filter(AmongPairs(("backfill", "number"), numbers))
        blocks = {(block.backfill_id, block.number): block for block in found}
        self._columns: list[TaskColumn] = []
        self._blocks: dict[Place, TaskBlock] = {}
        for (pk, ordinal), column in columns.items():
            number, position = divmod(ordinal - 1, BLOCK)
            if (block := blocks.get((pk, number))) is None:
                block = blocks[pk, number] = _new_block(pk, number)
            row = stored.get((pk, ordinal)) or TaskColumn(backfill_id=pk, ordinal=ordinal)
            if self._put(block, position, row, column):
                self._blocks[pk, number] = block

    @property
    def changed_backfills(self) -> set[int]:
        return {pk for pk, _ in self._blocks}

    def _put(self, block: TaskBlock, position: int, row: TaskColumn, column: Column) -> bool:
        before = block.runs[position]
        if column.cells is None:
            is_superseded = column.run == RunState.SUPERSEDED and before == RunState.GREEN
            after = RunState.OTHER if before == RunState.UNFINISHED else column.run if is_superseded else before
            block.runs = _with(block.runs, position, after)
            return after != before
        cells = {task_id: list(cell) for task_id, cell in column.cells.items()}
        if (before, block.seconds[position], row.stored_cells) == (column.run, column.seconds, cells):
            return False
        old = row.cells
        for task_id in old.keys() | cells.keys():
            was, cell = old.get(task_id, TaskCell(UNREAD)), column.cells.get(task_id, TaskCell(UNREAD))
            block.rows[task_id] = _with(block.rows.get(task_id) or UNREAD * BLOCK, position, cell.state)
            block.spent[task_id] = list(
                map(add, map(sub, block.spent.get(task_id, TimeSpent()), was.spent), cell.spent)
            )
        block.runs, block.seconds[position] = _with(block.runs, position, column.run), column.seconds
        row.stored_cells, row.bundle_version = cells, column.bundle_version
        self._columns.append(row)
        return True

    def save(self) -> None:
        _save(self._columns, ("backfill_id", "ordinal"), ("bundle_version", "stored_cells"))
        _save(self._blocks.values(), ("backfill_id", "number"), ("runs", "rows", "seconds", "spent"))


def _save(rows: Collection[TaskColumn] | Collection[TaskBlock], key: Sequence[str], fields: Sequence[str]) -> None:
    bulk.save([row for row in rows if row.pk], fields)
    if new := [row for row in rows if not row.pk]:
        values = [[getattr(row, name) for name in (*key, *fields)] for row in new]
        bulk.insert(type(new[0]), [*(name.removesuffix("_id") for name in key), *fields], values)


def _new_block(backfill_pk: int, number: int) -> TaskBlock:
    return TaskBlock(backfill_id=backfill_pk, number=number, runs=UNREAD * BLOCK, seconds=[None] * BLOCK)


def _with(letters: str, position: int, letter: str) -> str:
    return f"{letters[:position]}{letter}{letters[position + 1 :]}"
