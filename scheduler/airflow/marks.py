"""What tells one Airflow from another.

An Airflow has no id of its own, and two with the same DAGs have the same run ids. But each stamps its backfills and
runs to the microsecond, and those times survive a move, a backup and an upgrade.
"""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from datetime import datetime
from typing import NamedTuple, Protocol

from backfills.errors import PlainError
from scheduler.airflow.api.client import Client, optional_time
from scheduler.airflow.api.rest import ApiError
from scheduler.airflow.db.reader import Database

SAMPLE_SIZE = 10


class BackfillMark(NamedTuple):
    airflow_id: int
    created_at: datetime


class RunMark(NamedTuple):
    dag_id: str
    run_id: str
    queued_at: datetime | None
    start_date: datetime | None

    def is_stamped(self, queued_at: datetime | None, start_date: datetime | None) -> bool:
        """Whether the run has this mark's time.

        Either time will do: the run may have started, or been queued again, since one of the two was read.
        """
        return bool((queued_at and queued_at == self.queued_at) or (start_date and start_date == self.start_date))


Mark = BackfillMark | RunMark


class Forbidden(PlainError):
    """This user may not see the mark, so its absence says nothing."""


class Witness(Protocol):
    """Something that knows one Airflow's backfills and runs."""

    def sample(self) -> Collection[Mark]: ...
    def has(self, mark: Mark) -> bool: ...


def differ(one: Witness, other: Witness) -> bool:
    """Whether two witnesses know different Airflows.

    True if some mark could be looked for in the other witness, and none was found.
    """
    questions = [(other, mark) for mark in one.sample()] + [(one, mark) for mark in other.sample()]
    was_missed = False
    for witness, mark in questions:
        if isinstance(mark, RunMark) and not (mark.queued_at or mark.start_date):
            continue
        try:
            if witness.has(mark):
                return False
        except Forbidden:
            continue
        was_missed = True
    return was_missed


class DatabaseWitness:
    def __init__(self, opened: Callable[[], AbstractContextManager[Database]]) -> None:
        self._opened = opened

    def sample(self) -> list[Mark]:
        """The newest runs, which a copy that has gone its own way no longer shares with the original."""
        with self._opened() as database, database.snapshot() as airflow:
            runs = airflow.newest_runs(SAMPLE_SIZE)
        return [RunMark(run.dag_id, run.run_id, run.queued_at, run.start_date) for run in runs]

    def has(self, mark: Mark) -> bool:
        with self._opened() as database, database.snapshot() as airflow:
            if isinstance(mark, BackfillMark):
                return any(each.created_at == mark.created_at for each in airflow.backfills([mark.airflow_id]))
            runs = airflow.runs(mark.dag_id, [mark.run_id])
        return any(mark.is_stamped(run.queued_at, run.start_date) for run in runs)


class ApiWitness:
    def __init__(self, client: Client) -> None:
        self._client = client

    def sample(self) -> list[Mark]:
        """The newest runs that this user may see."""
        try:
            page = self._client.api.call("GET", "/dags/~/dagRuns", params={"order_by": "-id", "limit": SAMPLE_SIZE})
        except ApiError as error:
            if error.status != 403:
                raise
            return []
        return [
            RunMark(row["dag_id"], row["dag_run_id"], optional_time(row["queued_at"]), optional_time(row["start_date"]))
            for row in page["dag_runs"]
        ]

    def has(self, mark: Mark) -> bool:
        try:
            if isinstance(mark, BackfillMark):
                return self._client.backfill(mark.airflow_id).created_at == mark.created_at
            run = self._client.run(mark.dag_id, mark.run_id)
        except ApiError as error:
            if error.status == 403:
                raise Forbidden(str(error)) from None
            if error.status != 404:
                raise
            return False
        return run is not None and mark.is_stamped(run.queued_at, run.start_date)
