"""List findings. Exit status: 0 none, 1 findings, 2 could not check."""

import argparse
import json
import sys
from datetime import UTC, datetime, timedelta
from typing import Any

from backfills import wording
from backfills.errors import PlainError
from dashboard.cli.startup import deployment_named, start_django
from dashboard.config import environment
from scheduler.airflow import releases


def describe(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("name", metavar="NAME", nargs="?", help="a connected deployment")
    source.add_argument("--database", metavar="URL", help="an Airflow database to read now; stores nothing")
    parser.add_argument(
        "--now", metavar="TIME", type=_time, help="with --database: judge ages as of this ISO 8601 time"
    )
    parser.add_argument("--format", choices=["text", "json"], default="text")


def _time(text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text.strip())
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time like 2026-05-13T14:00:00Z") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def run(arguments: argparse.Namespace) -> int:
    findings = _stored(arguments.name) if arguments.database is None else _read(arguments.database, arguments.now)
    from backfills.detectors.fault import Severity

    findings.sort(key=lambda f: (-Severity(f["severity"]).rank, f["dag_id"], f["backfill_id"] or 0))
    if arguments.format == "json":
        print(json.dumps({"findings": findings}))
    else:
        print(_as_text(findings, _numbers(arguments.name) if arguments.database is None else {}))
    return 1 if findings else 0


def _read(url: str, now: datetime | None) -> list[dict[str, Any]]:
    from scheduler import checking
    from scheduler.airflow.db.address import DatabaseAddress
    from scheduler.airflow.db.reader import open_database

    with open_database(DatabaseAddress(url), environment.statement_timeout()) as database:
        findings = checking.check(database, history=timedelta(days=environment.history_days()), now=now)
        _say_what_is_unchecked("That Airflow", database.release, database.gaps.note, has_findings=bool(findings))
    return findings


def _say_what_is_unchecked(name: str, release: str, unread_note: str, *, has_findings: bool) -> None:
    if unread_note and not has_findings:
        raise PlainError(f"{name} has no findings so far, but not all of it is checked. {unread_note}")
    for note in filter(None, (releases.notice(release), unread_note)):
        print(f"Note: {note}", file=sys.stderr)


def _stored(name: str) -> list[dict[str, Any]]:
    start_django()
    deployment = deployment_named(name)
    if deployment.error:
        raise PlainError(f"{name} cannot be read, so its findings are stale. {deployment.error}")
    from backfills.progress.status import Status

    if deployment.mirrored_at is None or deployment.backfills.filter(status=Status.READING, read_error="").exists():
        raise PlainError(f"{name} has not been mirrored whole yet. Run `backfillwatch sync {name}` first.")
    has_findings = deployment.findings.unresolved().exists()
    _say_what_is_unchecked(name, deployment.airflow_version, deployment.unread_note, has_findings=has_findings)
    if unread := deployment.backfills.filter(removed_at=None, tasks_read_upto__isnull=False).count():
        backfills = wording.count(unread, "backfill")
        print(f"Note: the tasks of {backfills} have not been read. See BACKFILLWATCH_TASK_RUNS.", file=sys.stderr)
    if deployment.is_stale:
        print(f"Note: {name} was last read at {wording.moment(deployment.mirrored_at)}.", file=sys.stderr)
    return [finding.as_json() for finding in deployment.findings.unresolved().select_related("dag", "backfill")]


def _numbers(name: str) -> dict[int, str]:
    """The number of each finding's backfill, by the finding's id."""
    findings = deployment_named(name).findings.unresolved().select_related("backfill")
    return {finding.pk: finding.backfill.number for finding in findings if finding.backfill}


def _as_text(findings: list[dict[str, Any]], numbers: dict[int, str]) -> str:
    """A database that is checked directly has no numbers of ours, so its backfills go by Airflow's ids."""
    lines = []
    for finding in findings:
        backfill = numbers.get(finding["id"], finding["backfill_id"])
        where = "" if backfill is None else f", backfill {backfill}"
        number = "" if finding["id"] is None else f" (finding {finding['id']})"
        lines += [
            f"{finding['severity'].upper()} {finding['kind']}: {finding['dag_id']}{where}{number}",
            *(f"  {line}" for line in (f"{finding['summary']}.", *finding["evidence"])),
            f"  Advice: {finding['advice']}",
            "",
        ]
    return "\n".join([*lines, f"{wording.count(len(findings), 'finding')}." if findings else "No findings."])
