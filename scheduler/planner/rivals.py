"""The open backfills that keep a DAG from having another just now, and what a plan says of them."""

from collections.abc import Collection, Iterable
from datetime import datetime
from typing import NamedTuple, TypeVar

from backfills import admission
from backfills.models import Backfill, BackfillRun, Deployment
from backfills.planning.facts import ExistingRun, PlanIssue, PlannedRun, Step
from backfills.planning.request import Mode, Request
from backfills.progress.outcomes import UNSETTLED
from backfills.progress.status import ACTIVE, Status
from backfills.records import SUCCESS, RunRecord
from scheduler.airflow.api.client import Client

NOT_MIRRORED = "(just created in Airflow)"
Run = TypeVar("Run", bound=ExistingRun | RunRecord)


class OpenBackfill(NamedTuple):
    """The backfill that keeps a DAG from having another."""

    number: str
    stored: Backfill | None
    """None until the mirror has met it."""

    @property
    def is_closing(self) -> bool:
        """Whether its runs have all ended, so that Airflow closes it within 30 seconds."""
        return bool(self.stored and not self.stored.is_ordered and self.stored.total and not self.stored.remaining)


def find_open_backfill(
    deployment: Deployment, client: Client, dag_id: str, dates: Collection[datetime] | None = None
) -> OpenBackfill | None:
    """Finds the DAG's open backfill: Airflow knows of native ones, and we of ordered ones and those closed early.

    With the `dates` of an ordered backfill, an ordered one counts only if the two cannot run side by side.
    """
    dag = deployment.dags.filter(name=dag_id).first()
    ours = [each for each in admission.rivals(dag, dates=dates) if each.is_ordered or each.completed_at] if dag else []
    if ours:
        return OpenBackfill(number=ours[0].number, stored=ours[0])
    if native := next((each for each in client.backfills(dag_id) if not each.is_closed), None):
        mirrored = deployment.backfills.filter(airflow_id=native.airflow_id, dag__name=dag_id, removed_at=None)
        stored = mirrored.first()
        return OpenBackfill(number=stored.number if stored else NOT_MIRRORED, stored=stored)
    return None


def claimed_dates(request: Request, runs: Iterable[PlannedRun]) -> list[datetime]:
    """The dates on which an ordered plan can clash. One that queues may yet run those that it now skips."""
    return [run.period.date for run in runs if request.queue or run.step != Step.SKIP]


def open_backfill(deployment: Deployment, client: Client, dag_id: str) -> list[PlanIssue]:
    """Returns the blocker for a DAG that has an open backfill, or an empty list."""
    found = find_open_backfill(deployment, client, dag_id)
    return [_blocker(dag_id, found, "a DAG can have only one")] if found else []


def blockers(request: Request, rival: OpenBackfill | None) -> list[PlanIssue]:
    if rival is None or rival.is_closing or request.queue:
        return []
    are_both_ordered = request.mode == Mode.ORDERED and rival.stored and rival.stored.is_ordered
    why = "their dates overlap or depend on each other" if are_both_ordered else "a DAG can have only one"
    return [_blocker(request.dag_id, rival, why)]


def _blocker(dag_id: str, rival: OpenBackfill, why: str) -> PlanIssue:
    ours = rival.stored
    if rival.is_closing:
        way_out = "Its runs have ended, and Airflow closes it within 30 seconds."
    elif ours and ours.status == Status.EMPTY:
        way_out = "It has no runs, and a running scheduler closes it within 3 minutes."
    else:
        way_out = "Wait for it to end" + ("." if ours and ours.completed_at else ", or cancel it.")
    text = f"Backfill {rival.number} of {dag_id} is still open, and {why}. {way_out}"
    return PlanIssue("open_backfill", "dag", text, {"queue": "yes"}, ours.pk if ours else None, label="Queue behind it")


def warnings(request: Request, rival: OpenBackfill | None) -> list[PlanIssue]:
    if rival is None or rival.is_closing:
        return []
    text = (
        f"It is queued behind backfill {rival.number} of {request.dag_id}, whose dates are taken to succeed. Once the "
        "DAG is free it is planned again, and asks you if that gives anything else."
    )
    return [PlanIssue("queued", "dag", text, backfill_pk=rival.stored.pk if rival.stored else None)]


def once_they_have_run(deployment: Deployment, dag_id: str, existing: Iterable[Run]) -> list[Run | ExistingRun]:
    """The runs as they will be if the DAG's open backfills succeed."""
    backfills = deployment.backfills.requested().filter(dag__name=dag_id, status__in=ACTIVE)
    coming = BackfillRun.objects.filter(backfill__in=backfills, outcome__in=UNSETTLED, logical_date__isnull=False)
    ids = {date: own or other for date, own, other in coming.values_list("logical_date", "run_id", "dag_run__run_id")}
    foreseen = (
        ExistingRun(run_id or "", SUCCESS, "backfill", date, "", None, None, None, {}) for date, run_id in ids.items()
    )
    return [*(run for run in existing if run.logical_date not in ids), *foreseen]
