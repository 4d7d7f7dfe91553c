"""Show the calls that would repair a finding and, once confirmed, hand them to the running loops."""

import argparse
from functools import partial

from backfills.errors import PlainError
from dashboard.cli.launching import Launcher
from dashboard.cli.server import Server
from dashboard.cli.startup import confirm, note_if_idle, shell_user


def describe(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("finding", metavar="FINDING_ID", type=int, help="as `check NAME` lists it")
    add(
        "--run-on-latest-version",
        action=argparse.BooleanOptionalAction,
        help="of the DAG, where its bundle has versions",
    )
    add("--overrule-never-rerun", action="append", metavar="T", help="run this marked task again all the same")
    add("--yes", action="store_true", help="repair without asking")


def run(arguments: argparse.Namespace) -> int:
    server = Server.local()
    from backfills import repairs
    from backfills.detectors.fault import Kind
    from backfills.linking import rebuilding
    from backfills.models import Finding
    from backfills.models.action_json import RerunOptions
    from scheduler.loops.act import repair_preview

    finding = Finding.objects.filter(pk=arguments.finding).first()
    if finding is None:
        raise PlainError(f"There is no finding {arguments.finding}. `backfillwatch check NAME` lists them.")
    options = RerunOptions(
        run_on_latest=arguments.run_on_latest_version, overruled=arguments.overrule_never_rerun or []
    )
    if finding.kind == Kind.STALE_DOWNSTREAM:
        plan = rebuilding.request_plan(finding, user=shell_user(), options=options)
        return Launcher(arguments).run(server, partial(server.get, f"/plans/{plan.pk}/preview"))
    repair = repair_preview.preview(finding, options)
    if repair.refusal:
        raise PlainError(repair.refusal)
    print(f"{finding.backfill or finding.dag}: {finding.summary}.", *repair.notes, sep="\n")
    print(*(f"  {call}" for call in repair.calls), sep="\n", flush=True)
    confirm("Make these calls?", yes=arguments.yes)
    action = repairs.request_repair(finding, user=shell_user(), options=options)
    note_if_idle(finding.deployment)
    print(f"Accepted as action {action.pk}. Follow it on the Activity page.")
    return 0
