"""Plan a backfill, show the plan, and launch it. The running loops carry it on."""

import argparse
import hashlib
import json
import os
import re
from functools import partial
from typing import Any

from backfills.errors import PlainError
from dashboard.cli import server, steering, waiting
from dashboard.cli.launching import Launcher
from dashboard.cli.startup import read_file, require_name

# Each stays the same when a job is run again: GitHub Actions, GitLab, Buildkite, CircleCI, Azure Pipelines, Jenkins.
CI_RUN_IDS = (
    "GITHUB_RUN_ID",
    "CI_PIPELINE_ID",
    "BUILDKITE_BUILD_ID",
    "CIRCLE_PIPELINE_ID",
    "BUILD_BUILDID",
    "BUILD_TAG",
)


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
        "--reprocess",
        choices=["none", "failed", "completed"],
        help="which existing runs to run again (default none; with --task, completed)",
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
    add("--allow-empty", action="store_true", help="exit 0 if nothing is left to run")
    add("--idempotency-key", metavar="KEY", help="launch once for this key (default: once for each run of a CI job)")
    waiting.describe(parser)
    server.describe(parser)


def run(arguments: argparse.Namespace) -> int:
    launcher, typed = Launcher(arguments), _typed(arguments)
    if arguments.dry_run and arguments.wait:
        raise PlainError("--dry-run launches nothing, so there is nothing to --wait for.")
    key = None if arguments.dry_run else _key(arguments, typed)
    asked = server.server_for(arguments)
    require_name(arguments.name)
    # On the local data, a second launch without --wait is refused as busy, which scripts may rely on.
    joins = bool(asked.address or arguments.wait) and not arguments.dry_run
    body = {"deployment": arguments.name, "typed": typed, "key": key, "joins": joins}
    return launcher.run(asked, partial(_request_plan, asked, body), key)


def _request_plan(asked: server.Server, body: dict[str, Any]) -> Any:
    preview = asked.post("/plans/typed", body)
    if preview["state"] == "blocked":
        asked.deployment(body["deployment"])  # If the name is at fault, this refusal lists the right ones.
    return preview


def _typed(arguments: argparse.Namespace) -> dict[str, str]:
    from backfills.planning import date_list
    from backfills.planning.request import FIELDS, NAME_FIELDS, TYPED_ON_LATEST
    from backfills.planning.selection import parse_names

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
        typed["run_on_latest"] = TYPED_ON_LATEST[arguments.run_on_latest_version]
    return typed


def _key(arguments: argparse.Namespace, typed: dict[str, str]) -> str | None:
    if (key := arguments.idempotency_key) is not None:
        if not re.fullmatch(r"[ -~]{1,200}", key.strip()):
            raise PlainError("--idempotency-key takes 1 to 200 plain ASCII characters.")
        return str(key.strip())
    run_ids = [os.environ[name] for name in CI_RUN_IDS if os.environ.get(name)]
    if not (run_ids and (server.address_in(arguments) or arguments.wait)):
        return None
    return hashlib.sha256(json.dumps([run_ids, arguments.name, typed], sort_keys=True).encode()).hexdigest()
