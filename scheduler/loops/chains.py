"""The chains loop: follows the runs that Airflow triggers for a chain, and sums the chain up."""

import time
from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from backfills.alerts import raising
from backfills.errors import PlainError
from backfills.linking import chains
from backfills.linking.reach import Triggered
from backfills.models import Action, Backfill, BackfillRun, Chain, TriggeredRun
from backfills.progress.outcomes import Outcome
from backfills.progress.status import ACTIVE, Status
from backfills.records import FAILED, QUEUED
from scheduler import leases, polling
from scheduler.access import client_of
from scheduler.airflow.api import linking
from scheduler.airflow.api.client import Client
from scheduler.airflow.api.rest import ApiError

SHORTEST_PAUSE_SECONDS = 1
REST_PER_SECOND_OF_WORK = 10
RUNS_PER_STEP = 25
# A scheduler starts an asset's readers well within this, unless they wait for other assets too.
ASSET_PATIENCE = timedelta(seconds=60)


def _due(now: datetime) -> QuerySet[Chain]:
    """One that has ended is due again as soon as any of its backfills is at work."""
    reopened = Q(due_at=None, pk__in=Backfill.objects.filter(status__in=ACTIVE, is_ordered=True).values("chain"))
    return leases.unclaimed(Chain.objects.filter(Q(due_at__lte=now) | reopened, deployment__removal=None), now)


def due_ids() -> list[int]:
    return polling.ids(_due)


def step(chain_id: int) -> None:
    with leases.claim(_due(timezone.now()), chain_id) as lease:
        if lease is None:
            return
        started, error = time.monotonic(), ""
        chain = Chain.objects.select_related("deployment", "root").get(pk=chain_id)
        try:
            _follow(chain, lease)
        except PlainError as failure:
            error = str(failure)
        now = chain.deployment.airflow_now()
        likely_end = chains.likely_end(chain, now)
        rest = max((time.monotonic() - started) * REST_PER_SECOND_OF_WORK, SHORTEST_PAUSE_SECONDS)
        with lease.transaction():
            chain = Chain.objects.select_related("deployment", "root").get(pk=chain_id)
            _await_triggers(chain)
            status = chains.status_of(chain)
            is_over = status not in ACTIVE
            if is_over and _is_being_steered(chain):
                status, is_over = Status(chain.status), not chain.is_active
            if is_over:
                raising.chain_ended(chain, status)
            sums = {"status": status.value, "error": error, "ended_at": (chain.ended_at or now) if is_over else None}
            due_at = None if is_over else timezone.now() + timedelta(seconds=rest)
            lease.update(**sums, likely_end=likely_end, due_at=due_at)
            if any(getattr(chain, name) != value for name, value in sums.items()):
                chain.deployment.mark_changed()


def _is_being_steered(chain: Chain) -> bool:
    """A retry that has been accepted reopens its backfill in a moment."""
    return Action.objects.filter(backfill__chain=chain, finished_at=None).exists()


def _await_triggers(chain: Chain) -> None:
    """Notes a run to look for, for each DAG that a date which has succeeded triggers."""
    members = {each.dag.name: each for each in chain.members}
    pairs = {(each.source, each.dag_id) for each in chain.triggers if each.source in members}
    for source, dag_name in sorted(pairs):
        known = TriggeredRun.objects.filter(
            source=OuterRef("pk"), dag_name=dag_name, source_ended_at=OuterRef("end_date")
        )
        new = members[source].runs.filter(~Exists(known), outcome=Outcome.SUCCESS, end_date__isnull=False)
        ends = dict(new.values_list("pk", "end_date")[: RUNS_PER_STEP * 20])
        chain.triggered_runs.filter(source__in=ends, dag_name=dag_name).delete()
        TriggeredRun.objects.bulk_create(
            TriggeredRun(chain=chain, source_id=pk, source_ended_at=end, dag_name=dag_name)
            for pk, end in ends.items()
            if end
        )


def _follow(chain: Chain, lease: leases.Lease) -> None:
    """Failed ones are looked at again too, since someone may have cleared them."""
    rows = chain.triggered_runs.filter(state__in=[*TriggeredRun.OPEN, FAILED]).select_related("source__backfill__dag")
    if chain.is_cancelled or not (due := list(rows.order_by("looked_at", "pk")[:RUNS_PER_STEP])):
        return
    with client_of(chain.deployment, settings.BACKFILLWATCH_API_BUDGET) as client:
        for each in due:
            before = each.state
            each.state, each.looked_at = _state(each, chain, client), timezone.now()
            with lease.transaction():
                each.save(update_fields=["run_id", "state", "looked_at"])
                if each.state != before:
                    chain.deployment.mark_changed()


def _state(triggered: TriggeredRun, chain: Chain, client: Client) -> str:
    source = triggered.source
    ways = [
        each for each in chain.triggers if (each.source, each.dag_id) == (source.backfill.dag.name, triggered.dag_name)
    ]
    try:
        triggered.run_id = triggered.run_id or next(filter(None, (_run_id(each, source, client) for each in ways)), "")
        run = client.run(triggered.dag_name, triggered.run_id) if triggered.run_id else None
    except ApiError as error:
        if error.status != 403:
            raise
        return TriggeredRun.UNTOLD
    # A trigger that found its run already there, and left it alone, has started nothing.
    if run and not (run.queued_at and run.queued_at < chain.created_at):
        return run.state or QUEUED
    is_early = chain.deployment.airflow_now() - triggered.source_ended_at < ASSET_PATIENCE
    return TriggeredRun.AWAITED if is_early and any(each.asset for each in ways) else TriggeredRun.UNTOLD


def _run_id(way: Triggered, source: BackfillRun, client: Client) -> str:
    if way.asset:
        since = source.backfill.created_at
        return linking.triggered_by_assets(client, way.source, source.run_id, since).get(way.dag_id, "")
    return linking.triggered_by_task(client, way.source, source.run_id, way.task_id)
