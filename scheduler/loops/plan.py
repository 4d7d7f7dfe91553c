"""The plan loop: builds each requested plan."""

import logging

from backfills.errors import PlainError
from backfills.models import Plan
from backfills.planning.facts import Draft, Remark
from scheduler import leases, planner
from scheduler.access import client_of

logger = logging.getLogger(__name__)


def due_ids() -> list[int]:
    return list(leases.due(Plan.objects.all()).values_list("pk", flat=True))


def step(plan_id: int) -> None:
    with leases.claim(leases.due(Plan.objects.all()), plan_id) as lease:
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
    return Draft(blockers=[Remark("could_not_plan", "deployment", text)])
