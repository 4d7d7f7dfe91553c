"""What the database reader and the API reader both offer, so that a caller need not know which it has."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import NamedTuple, Protocol

from backfills.planning.definition import Definition
from backfills.progress.wait_evidence import AirflowHealth, BusyTasks, OpenTask, Predecessor, Upstream
from backfills.records import (
    BackfillRecord,
    DagRecord,
    Expectation,
    OrderSource,
    OrdinalRecord,
    QueueDigest,
    RunKey,
    RunRecord,
    RunTasks,
    Successes,
    TaskRecord,
)


class OrdinalPage(NamedTuple):
    """Consecutive ordinals of one backfill, with their runs."""

    ordinals: list[OrdinalRecord]
    after: int
    """The page begins after this ordinal. It is 0 from a reader that can only give all of them."""
    is_last: bool
    unlisted_queue: QueueDigest | None = None
    """On the last page, the queued runs that name the backfill but have no ordinal. None if that is not known."""
    may_renumber: bool = False
    """The page is the whole backfill, and a date may have another ordinal than it had in an earlier read."""
    replaced_runs: Collection[RunKey] = ()
    """With `may_renumber`, the DAG and run ids of stored runs that are gone, and whose id another run now has."""


class Gaps(NamedTuple):
    """What cannot be read of a release that is newer than we know."""

    note: str = ""
    """Names each part, and the cause."""
    lacks_tasks: bool = False
    lacks_log: bool = False


class WaitEvidenceReader(Protocol):
    """Reads the evidence for why a backfill waits."""

    def expect(self, dag_ids: Collection[str], runs: Collection[RunKey]) -> None:
        """Announce the DAGs and runs that will be asked about, so that a reader that can may read all at once."""

    def health(self, now: datetime) -> AirflowHealth:
        """Airflow's heartbeats and pools, and the ordinary runs that compete for its schedulers."""

    def import_error(self, dag_id: str) -> str | None:
        """The last line of a DAG's import error. It is empty if we may not read it, and None if the DAG imports."""

    def examined_at(self, dag_id: str) -> dict[str, datetime]:
        """When a scheduler last looked at each running run of a DAG."""

    def open_tasks(self, dag_id: str, run_ids: Collection[str]) -> Mapping[str, Sequence[OpenTask]]:
        """The tasks that have not ended, by run id."""

    def predecessor(
        self, dag_id: str, date: datetime, task_ids: Collection[str], *, catchup: bool
    ) -> Predecessor | None:
        """The run before `date`, if one of these tasks has not succeeded in it, or it lacks the first of them."""

    def busy_tasks(self) -> Sequence[BusyTasks]:
        """The tasks of all DAGs that are queued, running or deferred."""

    def ordinary_runs(self) -> Mapping[str, Sequence[datetime]]:
        """By DAG, the logical dates of the running runs of no backfill, oldest first."""

    def upstream(self, dag_id: str, first: datetime, last: datetime) -> Upstream:
        """A DAG that a sensor waits for, with some of its runs from `first` to `last`. Unfinished ones come first."""


class AirflowSnapshot(Protocol):
    """Airflow as of one moment."""

    def now(self) -> datetime:
        """The time by Airflow's clock."""

    def backfills(self, ids: Collection[int]) -> list[BackfillRecord]:
        """The backfills with these ids, leaving out any that Airflow does not have."""

    def dags(self, dag_ids: Collection[str]) -> list[DagRecord]:
        """The DAGs with these ids, leaving out any that Airflow does not have."""

    def dated_runs(self, dag_id: str, first: datetime, last: datetime) -> list[RunRecord]:
        """A DAG's runs with logical dates from `first` to `last`."""

    def runs_queued_since(self, dag_id: str, since: datetime) -> list[RunRecord]:
        """A DAG's runs that were created, or queued again, at `since` or later."""

    def ordinal_pages(self, backfills: Sequence[BackfillRecord], *, after: int, size: int) -> list[OrdinalPage]:
        """The next page of the first backfill, and of those that follow it and fit into `size` ordinals with it.

        A reader that cannot page gives all of the first one's ordinals.
        """

    def order_source(self, backfill_id: int) -> OrderSource:
        """How a backfill's order is known. Ask after `ordinal_pages`."""

    def expectations(self, records: Sequence[BackfillRecord]) -> list[Expectation | None]:
        """The runs that each backfill should have, if that can be told. Ask after `ordinal_pages`."""

    def definition_times(self) -> dict[str, datetime]:
        """A time for each DAG whose definition is on offer. While it stays the same, so does the definition."""

    def some_definition_times(self, dag_ids: Collection[str], since: datetime) -> dict[str, datetime]:
        """A cheaper part of those: for these DAGs, and for those that got a new version after `since`."""

    def definitions(self, dag_ids: Collection[str]) -> dict[str, Definition | None]:
        """Each DAG's current definition, or None if it cannot be read."""

    def tasks_of(self, keys: Collection[RunKey], *, every_task: bool = False) -> dict[RunKey, RunTasks]:
        """The tasks of each run. Unless `every_task`, only the tries that had trouble, came later or have a note."""

    def task_states(self, keys: Collection[RunKey]) -> Mapping[RunKey, Sequence[TaskRecord]]:
        """How every task of each run stands. A run that Airflow does not have has no tasks."""

    def successes(self, keys: Collection[RunKey], task_ids: Collection[str]) -> Mapping[RunKey, Successes]:
        """Which of these tasks have succeeded in each run, in any try."""

    def scheduled_successes(self, dag_id: str, most: int) -> list[str]:
        """The ids of a DAG's latest scheduled runs that succeeded."""

    def wait_evidence(self) -> WaitEvidenceReader:
        """The reader of the evidence for why a backfill waits."""


class Reader(Protocol):
    """An open way into one Airflow, by its database or by its API."""

    @property
    def release(self) -> str:
        """Airflow's release, such as "3.3". It is empty if it has not been read."""

    @property
    def gaps(self) -> Gaps:
        """What cannot be read of it, while the rest can."""

    def snapshot(self) -> AbstractContextManager[AirflowSnapshot]:
        """Open a view of Airflow. It may hold a transaction there, so leave it soon."""
