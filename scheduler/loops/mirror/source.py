"""What the mirror needs of an Airflow. `DatabaseSource` and `ApiSource` provide it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from backfills.models import Backfill
from backfills.records import BackfillRecord, DagRecord, EventRecord, QueueDigest, RunRecord
from scheduler.airflow.reading import Reader
from scheduler.loops.mirror.cursor import Cursor
from scheduler.loops.mirror.store import RunKey


@dataclass(frozen=True, kw_only=True)
class Changes:
    """What one cycle has read of Airflow, and is to store."""

    cursor: Cursor
    """Where the next cycle goes on from."""
    now: datetime
    """The time by Airflow's clock."""
    horizon: datetime
    """Runs outside backfills are kept only if they are more recent than this."""
    history_starts_at: datetime | None
    """Set if Airflow is known to have older runs than we keep."""

    starts_afresh: bool
    """The cursor was new or no longer fitted Airflow, so every backfill must be read again."""
    is_survey: bool
    has_backlog: bool
    """There was more to read than one cycle takes."""
    has_all_events: bool
    """The log has been read to its end. Until then nothing is concluded."""
    definitions_due: bool
    """This cycle should ask which DAGs' definitions have changed."""

    dags: list[DagRecord]
    dag_names: set[str] | None
    """The DAGs that were looked for. None means all."""
    backfills: list[BackfillRecord]
    stored: list[Backfill]
    """Our backfills that were looked for. One that is not in `backfills` has left Airflow."""
    empty: list[Backfill]
    """Those of `stored` that had no runs."""
    unexplained_ids: set[int]
    """Airflow's ids of the backfills that only a full read can bring up to date."""
    runs: dict[RunKey, RunRecord | None]
    """None stands for a run that we asked about and Airflow does not have."""
    replaced_runs: Collection[RunKey] = ()
    """Stored runs that are gone, and whose id another run now has, where `runs` cannot show that."""
    events: list[EventRecord]

    agrees: Callable[[Backfill, QueueDigest], bool]
    """Whether this digest of our copy of a backfill's queue fits what was read. It asks Airflow nothing."""


class Source(Reader, Protocol):
    """One deployment's Airflow, for the length of one cycle. Making one reads nothing."""

    def read_changes(self, cursor: Cursor, *, survey: bool) -> Changes:
        """Read what may have changed since `cursor`, which is left as it is. It is a cycle's first call.

        `survey` adds the periodic look at what changes without a trace. A fresh cursor implies it.
        """
