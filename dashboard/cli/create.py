"""Plan a backfill, show the plan, and launch it. The running loops carry it on."""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from backfills import wording
from backfills.errors import PlainError
from backfills.planning import date_list, preview
from backfills.planning.facts import PlanIssue, Step
from backfills.planning.request import FIELDS, NAME_FIELDS, REPROCESS, Blocked, Mode
from backfills.planning.selection import parse_names
from dashboard.cli import steering
from dashboard.cli.startup import confirm, deployment_named, note_if_idle, read_file, shell_user, start_django

if TYPE_CHECKING:
    from backfills.models import Plan

MOST_STRETCHES = 20


def describe(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", help="the deployment")
    add("dag", metavar="DAG")
    add("--from", dest="from_date", metavar="D", help="such as 2026-05-13, or '13 May 2026 14:00'")
    add("--to", dest="to_date", metavar="D", help="a date alone includes that whole day")
    add(
        "--dates-file", metavar="FILE", help="with --ordered: a list of dates instead of a range; - reads it from input"
    )
    add("--timezone", dest="zone", metavar="ZONE", help="of dates that name none (default UTC)")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--ordered", dest="mode", action="store_const", const="ordered", help="release the runs in strict order")
    mode("--mark-success", dest="mode", action="store_const", const="mark_success", help="mark the range; run nothing")
    add("--task", dest="tasks", action="append", metavar="T", help="run only this task, group or glob; may be repeated")
    add("--downstream-tasks", action="store_const", const="yes", help="with all that is downstream of those")
    add("--except-task", dest="except_tasks", action="append", metavar="T", help="leave this out; may be repeated")
    add("--overrule-never-rerun", action="append", metavar="T", help="run this marked task again all the same")
    add("--with-downstream", action="store_const", const="yes", help="a chain: with every DAG that is built from it")
    add("--with-dag", dest="with_dags", action="append", metavar="DAG", help="with this one only; may be repeated")
    add("--with-missing-upstream", action="store_const", const="yes", help="with missing, failed or stale inputs")
    add("--max-active-runs", metavar="N", help="default 10")
    add("--reverse", dest="direction", action="store_const", const="reverse", help="newest first")
    add(
        "--reprocess", choices=REPROCESS, help="which existing runs to run again (default none; with --task, completed)"
    )
    add("--stop-after-failures", metavar="N", help="with --ordered; 0 is never (default 1 at a cap of one, else 0)")
    add("--use-all-slots", action="store_const", const="yes", help="with --ordered: leave no run free for the schedule")
    steering.describe_pace(parser)
    add("--queue", action="store_const", const="yes", help="if the DAG is busy, wait for it")
    add("--conf", metavar="JSON")
    add("--run-on-latest-version", action=argparse.BooleanOptionalAction, help="for re-runs (default: Airflow's)")
    add("--note", metavar="TEXT")
    add("--dry-run", action="store_true", help="only show the plan")
    add("--yes", action="store_true", help="launch without asking, accepting every warning")
    add("--format", choices=["text", "json"], default="text")


def run(arguments: argparse.Namespace) -> int:
    start_django()
    as_json = arguments.format == "json"
    return show_and_launch(lambda: _request(arguments), yes=arguments.yes, as_json=as_json, dry_run=arguments.dry_run)


def show_and_launch(request: Callable[[], "Plan"], *, yes: bool, as_json: bool = False, dry_run: bool = False) -> int:
    from backfills import actions
    from backfills.models import Action

    try:
        plan = _built(request())
    except Blocked as blocked:
        if any("queue" in (each.offer or {}) for each in blocked.blockers):
            blocked.args = (f"{blocked} To wait for it, use --queue",)
        if as_json:
            issues = {"blockers": blocked.blockers, "warnings": blocked.warnings}
            told = {name: [each.as_json() for each in found] for name, found in issues.items()}
            print(json.dumps({"state": "blocked", **told}))
        else:
            for warning in blocked.warnings:
                print(_warning(warning), flush=True)
        raise
    if not as_json:
        print(_as_text(plan), _who_hears(plan), sep="\n", flush=True)
    action: Action | None = None
    if not dry_run:
        confirm(f"{plan.risk} Launch this plan?".strip(), yes=yes)
        action = actions.launch(plan, user=shell_user(), accepts_risk=True)
        note_if_idle(plan.deployment)
    if as_json:
        print(json.dumps({**plan.as_json(), "action_id": action and action.pk}))
    elif action:
        print(f"Accepted as action {action.pk}. Follow it on the Activity page.")
    return 0


def _request(arguments: argparse.Namespace) -> "Plan":
    from backfills import actions

    given: dict[str, Any] = vars(arguments)
    typed = {name: given[name] for name in FIELDS if given.get(name)} | steering.typed_pace(arguments)
    for name in typed.keys() & NAME_FIELDS:
        # An unset variable in a script must not turn one task into all.
        if not all(map(parse_names, given[name])):
            raise PlainError(f"The name of a {'DAG' if name == 'with_dags' else 'task'} is empty.")
        typed[name] = " ".join(given[name])
    if arguments.dates_file:
        typed["dates"] = date_list.decode(read_file(arguments.dates_file))
        if not typed["dates"].strip():
            raise PlainError(f"{arguments.dates_file} is empty.")
    elif not (arguments.from_date and arguments.to_date):
        raise PlainError("Give both --from and --to, or --dates-file.")
    if arguments.run_on_latest_version is not None:
        typed["run_on_latest"] = "yes" if arguments.run_on_latest_version else "no"

    return actions.request_plan(deployment_named(arguments.name), typed, user=shell_user())


def _built(plan: "Plan") -> "Plan":
    from backfills.models.plan import PlanState
    from scheduler.loops import plan as plan_loop

    while plan.state == PlanState.BUILDING:
        plan_loop.step(plan.pk)  # Unless a worker got there first.
        plan.refresh_from_db()
        time.sleep(0.2 if plan.state == PlanState.BUILDING else 0)
    if plan.blockers:
        raise Blocked(*plan.blocker_remarks, warnings=plan.warning_remarks)
    return plan


def _who_hears(plan: "Plan") -> str:
    from django.conf import settings

    from backfills.alerts.recipients import audience_of

    audience = audience_of(plan, shell_user())
    text = str(audience)
    if not audience.always:
        text += f" To hear, run: backfillwatch subscribe EMAIL --dag {plan.request.dag_id} --severity info"
    if not settings.EMAIL_HOST:
        text += "\nEMAIL_URL is not set here. Unless the worker has it, mail is kept in the dashboard and not sent."
    return text


def _as_text(plan: "Plan") -> str:
    request = plan.request
    kind = {
        Mode.NATIVE: "Native backfill of",
        Mode.ORDERED: "Ordered backfill of",
        Mode.MARK_SUCCESS: "Mark successful:",
    }
    lines = [f"{kind[request.mode]} {request.dag_id} in {plan.deployment.name}"]
    stretches, show = preview.stretches(plan.runs, request), replace(request, zone=plan.zone).show
    for stretch in stretches[:MOST_STRETCHES]:
        ends = " to ".join(period.partition_key or show(period.date) for period in stretch.ends)
        lines.append(f"{stretch.length:>8,} {stretch.label}: {ends}{f' (ds {stretch.ds})' if stretch.ds else ''}")
    if len(stretches) > MOST_STRETCHES:
        lines.append(f"     and {len(stretches) - MOST_STRETCHES:,} more stretches; --format json lists every date")
    lines.append(plan.zone_note)
    if request.mode != Mode.MARK_SUCCESS:
        estimate, end_times = plan.estimate, plan.ends
        takes = estimate.range_text if estimate else "no past runs to estimate from"
        size = f"of {len(plan.reach.order)} DAGs" if plan.reach.members else wording.count(plan.task_total, "task")
        lines.append(f"{wording.count(plan.runs_in_all, 'run')}{',' * (not plan.reach.members)} {size}, {takes}.")
        told = {
            "Runs": ", ".join(plan.tasks.to_run),
            "Keeps": ", ".join(plan.tasks.not_to_run),
            "Estimate": estimate.details if estimate else "",
            "Pace": " ".join(request.pace.sentences()),
            "Ends": f"between {' and '.join(map(wording.moment, end_times))}"
            if end_times and request.pace.given
            else "",
            "Besides": plan.besides,
            "Code": plan.code if plan.counts.get(Step.RERUN) else "",
            request.mode.capitalize(): request.mode_reason and f"because {request.mode_reason}.",
        }
        lines += [f"{name}: {text}" for name, text in told.items() if text]
        lines += _reach(plan)
        lines.append(f"On failure: {wording.stop_rule(request.failure_limit)}.")
    return "\n".join([*lines, *map(_warning, plan.warning_remarks)])


def _reach(plan: "Plan") -> list[str]:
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


def _warning(issue: PlanIssue) -> str:
    offer = issue.offer or {}
    hint = f" For those, use --timezone {offer['zone']}" if offer.get("zone") else ""
    hint += " For the latest, use --run-on-latest-version" * (offer.get("run_on_latest") == "yes")
    return f"Warning: {issue.text}{hint}".replace("\n", "\n         ")
