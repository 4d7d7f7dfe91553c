"""Reads any DAG's runs by date, and their tasks, from Airflow itself. The mirror keeps only recent ones."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime

from django.conf import settings

from backfills.models import Deployment
from backfills.planning import steps
from backfills.planning.dates import Span
from backfills.planning.facts import ExistingRun
from backfills.records import RunRecord, TaskRecord
from scheduler.access import client_of, database_of
from scheduler.airflow.api.client import Client
from scheduler.airflow.api.tasks import Tasks
from scheduler.airflow.db.reader import Database

Run = RunRecord | ExistingRun


class RunHistory:
    def __init__(self, way: Database | Client) -> None:
        self._way = way

    def runs(self, dag_id: str, spans: Iterable[Span]) -> dict[datetime, Run]:
        """By logical date, the runs in these spans. It may have some from between them."""
        found: list[Run] = []
        for span in steps.few_stretches(spans):
            if isinstance(self._way, Client):
                found += self._way.runs(dag_id, *span)
            else:
                with self._way.snapshot() as airflow:
                    found += airflow.dated_runs(dag_id, *span)
        return {run.logical_date: run for run in found if run.logical_date}

    def ended_since(self, dag_id: str, since: datetime) -> Sequence[Run]:
        """Those that have a logical date."""
        found: Sequence[Run]
        if isinstance(self._way, Client):
            found = self._way.runs(dag_id, ended_since=since)
        else:
            with self._way.snapshot() as airflow:
                found = airflow.runs_ended_since(dag_id, since)
        return [run for run in found if run.logical_date and run.end_date]

    def tasks(self, dag_id: str, run_ids: Collection[str]) -> Mapping[str, Sequence[TaskRecord]]:
        """By run id."""
        keys = {(dag_id, run_id) for run_id in run_ids}
        if isinstance(self._way, Client):
            found = Tasks(self._way).task_states(keys)
        else:
            with self._way.snapshot() as airflow:
                found = airflow.task_states(keys)
        return {run_id: tasks for (_, run_id), tasks in found.items()}


@contextmanager
def history_of(deployment: Deployment) -> Iterator[RunHistory]:
    """By the database if that shows tasks, otherwise by the API."""
    if deployment.is_api_only or (deployment.lacks_tasks and deployment.has_usable_api):
        with client_of(deployment, settings.BACKFILLWATCH_API_BUDGET) as client:
            yield RunHistory(client)
    else:
        with database_of(deployment) as database:
            yield RunHistory(database)
