"""Thin wrappers for released names that have been replaced. Only `backfills.old_names` leads here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from django.conf import settings

from backfills.models import Backfill, Deployment
from backfills.progress.status import Status
from backfills.records import OrdinalRecord
from scheduler.access import client_of, database_of
from scheduler.airflow.api.reader import ApiReader, Memory
from scheduler.airflow.db.reader import Snapshot
from scheduler.airflow.reading import AirflowSnapshot, Reader
from scheduler.leases import Lease
from scheduler.loops.mirror.api_changes import ApiChanges
from scheduler.loops.mirror.cursor import Cursor
from scheduler.loops.mirror.cycle import MirrorCycle
from scheduler.loops.mirror.database_changes import DatabaseChanges
from scheduler.loops.mirror.ordinals import store_pages
from scheduler.loops.mirror.sources import ApiSource, DatabaseSource
from scheduler.loops.mirror.tries import FinishedTries


class Cycle(MirrorCycle):
    """A `MirrorCycle` that takes what `reader_of` gives."""

    def __init__(self, deployment: Deployment, lease: Lease, database: Any, *, hurry: bool) -> None:
        source = ApiSource(deployment, database) if deployment.is_api_only else DatabaseSource(deployment, database)
        super().__init__(deployment, lease, source, hurry=hurry)
        self.database, self.manners = database, self.policy


class Look(DatabaseChanges):
    """`DatabaseChanges` that are read as they are made."""

    def __init__(self, deployment: Deployment, airflow: Snapshot, cursor: Cursor, *, survey: bool) -> None:
        super().__init__(deployment, airflow, cursor, survey=survey)
        self.read()


class ApiLook(ApiChanges):
    """`ApiChanges` that are read as they are made."""

    def __init__(self, deployment: Deployment, airflow: ApiReader, cursor: Cursor, *, survey: bool) -> None:
        super().__init__(deployment, airflow, cursor, survey=survey)
        airflow.replaced = set(self.read().replaced_runs)


class FirstRead(FinishedTries):
    """`FinishedTries` of one backfill."""

    def __init__(self, backfill: Backfill) -> None:
        super().__init__(backfill.deployment)
        self._backfill = backfill

    def read(self, airflow: AirflowSnapshot, places: Sequence[OrdinalRecord]) -> None:
        if self._backfill.status == Status.READING:
            self.read_runs(airflow, (each.run for each in places))


def store_ordinals(
    backfill: Backfill, records: Sequence[OrdinalRecord], now: datetime, tasks: FinishedTries
) -> set[int]:
    """Store one backfill's page."""
    return store_pages(backfill.deployment, {backfill: records}, now, tasks)


@contextmanager
def reader_of(deployment: Deployment, memory: Memory) -> Iterator[Reader]:
    """Open a deployment's bare reader. The mirror uses `open_source`."""
    if deployment.is_api_only:
        with client_of(deployment, settings.BACKFILLWATCH_API_BUDGET) as client:
            yield ApiReader(client, memory)
    else:
        with database_of(deployment) as database:
            yield database
