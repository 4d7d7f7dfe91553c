"""The two implementations of `Source`, and the choice between them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from django.conf import settings

from backfills.models import Deployment
from scheduler.access import client_of, database_of
from scheduler.airflow.api.reader import ApiReader
from scheduler.airflow.db.reader import Database, Snapshot
from scheduler.airflow.reading import Gaps
from scheduler.loops.mirror.api_changes import ApiChanges
from scheduler.loops.mirror.api_memory import StoredMemory
from scheduler.loops.mirror.cursor import Cursor
from scheduler.loops.mirror.database_changes import DatabaseChanges
from scheduler.loops.mirror.source import Changes, Source


@contextmanager
def open_source(deployment: Deployment) -> Iterator[Source]:
    """Open a deployment for one cycle: by its database if we have that, otherwise by its API."""
    if deployment.is_api_only:
        with client_of(deployment, settings.BACKFILLWATCH_API_BUDGET) as client:
            yield ApiSource(deployment, ApiReader(client, StoredMemory(deployment)))
    else:
        with database_of(deployment) as database:
            yield DatabaseSource(deployment, database)


class DatabaseSource:
    """The mirror's `Source` for a deployment whose database we may read."""

    def __init__(self, deployment: Deployment, database: Database) -> None:
        self._deployment, self._database = deployment, database

    @property
    def release(self) -> str:
        return self._database.release

    @property
    def gaps(self) -> Gaps:
        return self._database.gaps

    def snapshot(self) -> AbstractContextManager[Snapshot]:
        return self._database.snapshot()

    def read_changes(self, cursor: Cursor, *, survey: bool) -> Changes:
        with self.snapshot() as airflow:
            changes = DatabaseChanges(self._deployment, airflow, cursor, survey=survey).read()
        changes.cursor.is_log_forbidden, changes.cursor.lacks_tasks = self.gaps.lacks_log, self.gaps.lacks_tasks
        return changes


class ApiSource:
    """The mirror's `Source` for a deployment that we reach by its API alone."""

    def __init__(self, deployment: Deployment, reader: ApiReader) -> None:
        self._deployment, self._reader = deployment, reader

    @property
    def release(self) -> str:
        return self._reader.release

    @property
    def gaps(self) -> Gaps:
        return self._reader.gaps

    def snapshot(self) -> AbstractContextManager[ApiReader]:
        return self._reader.snapshot()

    def read_changes(self, cursor: Cursor, *, survey: bool) -> Changes:
        return ApiChanges(self._deployment, self._reader, cursor, survey=survey).read()
