"""Points a request for a cancelled backfill's dates to that backfill's Retry, which takes scattered dates too."""

from backfills import actions
from backfills.models import Deployment
from backfills.planning.checks import Proposal
from backfills.planning.facts import PlanIssue

# The ordinals travel in an address.
MOST_ORDINALS = 500


def with_retry(blocker: PlanIssue, deployment: Deployment, proposal: Proposal) -> PlanIssue:
    """The blocker with the ordinals to retry, if one cancelled backfill can re-run every date of the list."""
    dates = proposal.dates_to_run
    is_list_of_whole_runs = proposal.request.dates and not proposal.request.selection.is_partial
    if blocker.code != "cancelled_backfill_runs" or not is_list_of_whole_runs or len(dates) > MOST_ORDINALS:
        return blocker
    backfills = deployment.backfills.in_airflow().filter(dag__name=proposal.dag.dag_id)
    for backfill in backfills.filter(is_paused=True).exclude(completed_at=None).order_by("-pk"):
        backfill_runs = actions.retryable(backfill).filter(logical_date__in=dates)
        if len(ordinals := sorted(backfill_runs.values_list("ordinal", flat=True))) == len(dates):
            text = (
                f"{blocker.text} Retry on backfill {backfill.number} does that for just these dates, with its own conf."
            )
            return blocker._replace(text=text, backfill_pk=backfill.pk, retry_ordinals=ordinals)
    return blocker
