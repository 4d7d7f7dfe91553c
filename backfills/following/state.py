"""What is kept of a catch-up or a clear beside its runs."""

from datetime import datetime
from typing import Any

from backfills.storage.stored_json import StoredJson

FEWEST_RUNS = 3
FEWEST_RUNS_FOR_MAIL = 10
MOST_WAITING = 100_000
"""A catch-up lists no more dates than this ahead of those that Airflow has created."""


class Following(StoredJson):
    """The value of `Backfill.stored_following`. Only the mirror writes it."""

    # A catch-up.
    is_level: bool = False
    """Airflow has created its last date, so it gains no more."""
    next_date: datetime | None = None
    """The DAG's next logical date when its runs were last read."""
    basis: str = ""
    """Stands for the schedule from which its waiting dates were worked out."""
    timetable: dict[str, Any] | None = None
    """The `Timetable` that gives those dates. None if they cannot be foreseen."""
    next_due: datetime | None = None
    """When the period after its last date falls due. None if the schedule has no more."""
    seconds_per_run: float | None = None
    """Set while it falls behind: its runs end this far apart, which is more than `seconds_per_period`."""
    seconds_per_period: float | None = None

    # A clear.
    last_cleared_at: datetime | None = None
    is_one_by_one: bool = False
    """No call cleared several of its runs."""
    cleared_tasks: list[str] = []
    left_tasks: list[str] = []
    """Those that were not cleared in some run."""
    is_under_native: bool = False
    """Its queued runs are all from native backfills, whose caps Airflow still applies to them."""
    stranded_by: str = ""
    """The number of the cancelled backfill that holds all its queued runs, if one does."""

    @property
    def expects_dates(self) -> bool:
        """Whether it is a catch-up for which Airflow may create more runs."""
        return bool(self.basis) and not self.is_level

    @property
    def task_ids(self) -> list[str] | None:
        """The tasks that were cleared, or None if that is all of them."""
        is_partial = self.cleared_tasks and set(self.left_tasks) - set(self.cleared_tasks)
        return self.cleared_tasks if is_partial else None
