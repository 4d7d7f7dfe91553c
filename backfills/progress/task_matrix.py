"""A backfill's tasks by dates, as a letter for each task on each ordinal."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from backfills.progress.task_states import SUCCEEDED, TaskState, TimeSpent

UNREAD = " "


class RunState(StrEnum):
    """How an ordinal's run stood when its tasks were read. The letters are stored."""

    GREEN = "g"
    SUPERSEDED = "G"
    """It was green, and a later backfill has run its date again."""
    UNFINISHED = "r"
    OTHER = "x"


@dataclass(frozen=True)
class TaskMatrix:
    """Each text has a letter for each ordinal, from the first on, and they are all as long."""

    runs: str = ""
    rows: Mapping[str, str] = field(default_factory=dict)
    """By task id, the letters of `TaskState`."""
    seconds: Sequence[int | None] = ()
    """How long each run took, if it succeeded."""
    spent: Mapping[str, TimeSpent] = field(default_factory=dict)
    """By task id, over all dates."""

    def ordinals(self, task_id: str, *states: TaskState, of_runs: Iterable[RunState] = RunState) -> list[int]:
        """Where a task is in one of these states."""
        wanted = set(of_runs)
        matches = re.finditer(f"[{''.join(states)}]", self.rows.get(task_id, ""))
        return [match.end() for match in matches if self.runs[match.start()] in wanted]

    def having(self, *states: TaskState) -> list[str]:
        """The tasks that are in one of these states on any date."""
        return [task_id for task_id, letters in self.rows.items() if any(state in letters for state in states)]

    def state(self, task_id: str, ordinal: int) -> str:
        return self.rows.get(task_id, "")[ordinal - 1 : ordinal] or UNREAD

    def times_ended(self, task_id: str) -> int:
        """On how many dates a task has run to an end."""
        return sum(self.rows[task_id].count(state) for state in (*SUCCEEDED, TaskState.FAILED, TaskState.TIMED_OUT))


def matrix_of(runs: Mapping[int, tuple[RunState, Mapping[str, str]]]) -> TaskMatrix:
    """A matrix from each ordinal's run and its tasks' letters."""
    span = range(1, max(runs, default=0) + 1)
    task_ids = {task_id for _, letters in runs.values() for task_id in letters}
    return TaskMatrix(
        runs="".join(runs[n][0] if n in runs else UNREAD for n in span),
        rows={
            task_id: "".join(runs[n][1].get(task_id, UNREAD) if n in runs else UNREAD for n in span)
            for task_id in sorted(task_ids)
        },
    )
