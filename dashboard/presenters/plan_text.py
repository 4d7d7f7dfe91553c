"""Words a plan for the command line."""

from dataclasses import replace

from backfills import wording
from backfills.models import Plan
from backfills.planning import preview
from backfills.planning.facts import PlanIssue, Step
from backfills.planning.request import Mode

MOST_STRETCHES = 20


def lines(plan: Plan) -> list[str]:
    request = plan.request
    kind = {
        Mode.NATIVE: "Native backfill of",
        Mode.ORDERED: "Ordered backfill of",
        Mode.MARK_SUCCESS: "Mark successful:",
    }
    found = [f"{'Chain from' if plan.reach.members else kind[request.mode]} {request.dag_id} in {plan.deployment.name}"]
    stretches, show = preview.stretches(plan.runs, request), replace(request, zone=plan.zone).show
    for stretch in stretches[:MOST_STRETCHES]:
        ends = " to ".join(period.partition_key or show(period.date) for period in stretch.ends)
        found.append(f"{stretch.length:>8,} {stretch.label}: {ends}{f' (ds {stretch.ds})' if stretch.ds else ''}")
    if len(stretches) > MOST_STRETCHES:
        found.append(f"     and {len(stretches) - MOST_STRETCHES:,} more stretches; --format json lists every date")
    found.append(plan.zone_note)
    if request.mode != Mode.MARK_SUCCESS:
        estimate, end_times = plan.estimate, plan.ends
        takes = estimate.range_text if estimate else "no past runs to estimate from"
        size = f"of {len(plan.reach.order)} DAGs" if plan.reach.members else wording.count(plan.task_total, "task")
        found.append(f"{wording.count(plan.runs_in_all, 'run')}{',' * (not plan.reach.members)} {size}, {takes}.")
        told = {
            "Runs": ", ".join(plan.tasks.to_run),
            "Keeps": ", ".join(plan.tasks.not_to_run),
            "Note": plan.tasks.note and f"{plan.tasks.note} To run that too, use --downstream-tasks",
            "Estimate": estimate.details if estimate else "",
            "Pace": " ".join(request.pace.sentences()),
            "Ends": f"between {' and '.join(map(wording.moment, end_times))}"
            if end_times and request.pace.given
            else "",
            "Besides": plan.besides,
            "Code": plan.code if plan.counts.get(Step.RERUN) else "",
            request.mode.capitalize(): request.mode_reason and f"because {request.mode_reason}.",
        }
        found += [f"{name}: {text}" for name, text in told.items() if text]
        found += _reach(plan)
        found.append(f"On failure: {on_failure(plan)}.")
    return [*found, *map(warning, plan.warning_remarks)]


def on_failure(plan: Plan) -> str:
    request = plan.request
    if not request.failure_limit and (plan.reach.members or request.pace.stop_rate):
        return "holds the dates that need it" if plan.reach.members else "stops by their rate"
    return wording.stop_rule(request.failure_limit)


def _reach(plan: Plan) -> list[str]:
    reach = plan.reach
    return [
        *(f"With {each.dag_id}: {each.text}" for each in reach.members),
        *(f"Needs: {each.text} To include that, use --with-missing-upstream" for each in reach.needs),
        *(
            f"Makes stale: {each.text}" + f" To include that, use --with-dag {each.dag_id}" * bool(each.offer)
            for each in reach.stale
        ),
        *(f"Triggers: {each.text}" for each in reach.triggered),
    ]


def warning(issue: PlanIssue) -> str:
    offer = issue.offer or {}
    hint = f" For those, use --timezone {offer['zone']}" if offer.get("zone") else ""
    hint += " For the latest, use --run-on-latest-version" * (offer.get("run_on_latest") == "yes")
    return f"Warning: {issue.text}{hint}".replace("\n", "\n         ")
