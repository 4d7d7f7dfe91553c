"""The plan loop: builds each requested plan."""

import logging
from datetime import datetime

from django.db.models import QuerySet
from django.utils import timezone

from backfills.errors import PlainError
from backfills.models import Plan
from backfills.planning.facts import Draft, PlanIssue
from scheduler import leases, planner, polling
from scheduler.access import client_of

logger = logging.getLogger(__name__)


def _due(now: datetime) -> QuerySet[Plan]:
    return leases.due(Plan.objects.all(), now)


def due_ids() -> list[int]:
    return polling.ids(_due)


def step(plan_id: int) -> None:
    with leases.claim(_due(timezone.now()), plan_id) as lease:
        if lease:
            lease.update(**Plan.fields_of(_draft(Plan.objects.get(pk=plan_id), lease)))


def _draft(plan: Plan, lease: leases.Lease) -> Draft:
    try:
        with client_of(plan.deployment) as client:
            return planner.draft(
                plan.request,
                plan.deployment,
                client,
                plan.created_at,
                lambda text: lease.update(progress=text),
            )
    except leases.INTERRUPTIONS:
        raise
    except PlainError as error:
        text = str(error)
    except Exception as error:
        logger.exception("Could not build %s.", plan)
        text = f"Planning failed with {type(error).__name__}; the worker's log has more."
    return Draft(blockers=[PlanIssue("could_not_plan", "deployment", text)])
