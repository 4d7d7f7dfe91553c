"""The repair of a `stale_downstream` finding, which is the plan of a chain."""

from backfills import actions
from backfills.detectors.facts import StaleFacts
from backfills.detectors.fault import Kind
from backfills.errors import PlainError
from backfills.models import Finding, Link, Plan
from backfills.models.action_json import RerunOptions
from backfills.planning.date_list import MOST_DATES
from backfills.planning.request import TYPED_ON_LATEST


def refusal(finding: Finding) -> str:
    if finding.kind != Kind.STALE_DOWNSTREAM:
        return "Only a stale downstream is repaired by a plan."
    if finding.resolved_at and not finding.is_closed_by_hand:
        return "This finding has resolved."
    return finding.deployment.write_refusal


def request_plan(finding: Finding, *, user: str, options: RerunOptions | None = None) -> Plan:
    """Asks for the plan that rebuilds the stale dates, any stale inputs of theirs, and all that is built from them."""
    if reason := refusal(finding):
        raise PlainError(reason)
    dag, facts, options = finding.dag, StaleFacts.from_stored(finding.facts), options or RerunOptions()
    link = Link.objects.in_use().filter(downstream=dag, upstream__name=facts.upstream_dag_id).first()
    if link is None:
        raise PlainError("Its link is gone, or switched off.")
    dates = list(
        link.stale_dates.filter(is_reported=True).order_by("logical_date").values_list("logical_date", flat=True)
    )
    if (timetable := dag.definition.timetable) and timetable.cron:
        dates = [date for date in dates if timetable.ticks_at(timetable.tick_of(date))]
    if not dates:
        raise PlainError(f"None of these dates is one of the schedule of {dag.name}. Clear their runs in Airflow.")
    starts = [each.downstream_tasks for each in link.dated_strands]
    tasks = sorted({task_id for each in starts for task_id in each}) if all(starts) else []
    on_latest = options.run_on_latest if finding.deployment.can_choose_version else None
    typed = {
        "dag": dag.name,
        "mode": "ordered",
        "zone": str(dag.zone),
        "dates": "\n".join(date.astimezone(dag.zone).isoformat() for date in dates[:MOST_DATES]),
        "reprocess": "completed",
        "tasks": " ".join(tasks),
        "downstream_tasks": "yes" if tasks else "",
        "with_downstream": "yes",
        "with_missing_upstream": "yes",
        "run_on_latest": TYPED_ON_LATEST[on_latest],
        "overrule_never_rerun": " ".join(options.overruled),
        "note": f"Repair of finding {finding.pk}",
    }
    return actions.request_plan(finding.deployment, typed, user=user)
