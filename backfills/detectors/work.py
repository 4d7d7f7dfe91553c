"""What the rules on work left undone look at."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from backfills.date_names import DateNames
from backfills.detectors.facts import UndoneFacts
from backfills.detectors.fault import Fault
from backfills.planning.task_graph import TaskGraph
from backfills.progress.task_matrix import RunState, TaskMatrix
from backfills.progress.task_states import SUCCEEDED, RunSpan, TaskState, cells_of
from backfills.records import TaskRecord
from backfills.storage.stored_json import StoredJson

# For a daily DAG, they take in every day of a month.
ORDINARY_RUNS_COMPARED = 40


class Habits(StoredJson):
    """On how many of a DAG's latest scheduled runs each task did its work, and on how many it was skipped."""

    ran: dict[str, int] = {}
    skipped: dict[str, int] = {}

    @classmethod
    def of(cls, runs: Iterable[Sequence[TaskRecord]]) -> "Habits":
        states = [(task_id, cell.state) for tasks in runs for task_id, cell in cells_of(tasks, RunSpan()).items()]
        return cls(
            ran=Counter(task_id for task_id, state in states if state in SUCCEEDED),
            skipped=Counter(task_id for task_id, state in states if state == TaskState.SKIPPED),
        )


@dataclass(frozen=True)
class Work:
    """The tasks of one backfill, and what they are judged by."""

    matrix: TaskMatrix
    graph: TaskGraph
    dates_of: Callable[[Collection[int]], DateNames]
    habits: Habits = field(default_factory=Habits)
    errors: Mapping[str, str] = field(default_factory=dict)
    """By task id, why it failed in a green run, where that is known."""
    green: Collection[RunState] = (RunState.GREEN,)
    size: int = 0
    """How many ordinals the backfill has, of which some may be yet to run."""

    def being_run_again(self, on_record: Fault | None) -> set[int]:
        """The ordinals of an open finding that are not judged again until their runs have ended."""
        ordinals = UndoneFacts.from_stored(on_record.facts).ordinals if on_record else ()
        return {ordinal for ordinal in ordinals if self.matrix.runs[ordinal - 1 : ordinal] == RunState.UNFINISHED}
