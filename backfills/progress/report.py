"""The report on one backfill, as data. `report_text` words it for people."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any

from django.db.models import Count, Max, Min
from pydantic import BaseModel, Field

from backfills import wording
from backfills.hiding import screen
from backfills.models import Action, Backfill, Finding, TaskTry
from backfills.progress import failures, outlines, stored_tasks
from backfills.progress.blind_spots import blind_spots
from backfills.progress.outcomes import LOST, Outcome
from backfills.progress.task_matrix import UNREAD, TaskMatrix
from backfills.progress.task_states import SUCCEEDED, TaskState
from backfills.progress.time_spent import timing_of
from backfills.records import Origin

MOST_NOTES = 50


class Dates(BaseModel):
    ordinals: list[int]
    dates: str = Field(description="The same as a sentence names them.")


class OfRuns(Dates):
    what: str


class OfTask(Dates):
    task_id: str
    error: str = Field("", description="Empty if its log has not been read.")


class Asked(BaseModel):
    by: str
    at: datetime
    why: str = Field(description="The note given with the request.")
    dates: str = Field(description="Its first and last date, as a sentence names them.")
    from_date: datetime
    to_date: datetime
    is_reversed: bool
    max_active_runs: int
    reprocess: str
    conf_keys: list[str] = Field(description="Values are left out, since they may be secrets.")
    tasks: list[str] | None = Field(None, description="The tasks that it was to run. Null: all.")
    pace: list[str] = []
    overruled: list[str] = Field([], description="Tasks marked “never re-run” that were to run all the same.")


class Code(BaseModel):
    kind: str = Field(description="`dag_version` or `bundle_version`.")
    version: str
    runs: int
    first: str
    last: str


class TaskTotal(BaseModel):
    task_id: str
    succeeded: int = Field(description="On how many dates.")


class Note(BaseModel):
    task_id: str
    date: str
    text: str


class Found(BaseModel):
    id: int
    kind: str
    severity: str
    summary: str
    opened_at: datetime
    state: str = Field(description="`open`, `acknowledged`, `repaired` or `resolved`.")
    settled_at: datetime | None
    settled_by: str


class Done(BaseModel):
    id: int
    what: str
    by: str
    at: datetime
    state: str
    message: str


class Slow(BaseModel):
    task_id: str
    seconds: float
    mean_seconds: float


class Time(BaseModel):
    ended_at: datetime | None
    seconds: float | None = Field(description="From the request to the end.")
    task_seconds: dict[str, float] = Field(description="Summed over tasks, by where they were spent.")
    slowest: list[Slow]
    usual_run_seconds: float | None
    far_longer: Dates | None
    far_shorter: Dates | None


class Report(BaseModel):
    id: int
    name: str
    deployment: str
    dag_id: str
    is_ordered: bool
    origin: Origin = Origin.NATIVE
    chain: int | None = Field(None, description="The chain that it is part of.")
    status: str
    verdict: str = Field(description="The status as pages give it, which also tells of work left undone.")
    is_final: bool = Field(description="False while it runs, or while its tasks are being read.")
    counts: dict[str, int]
    asked: Asked
    tasks: list[TaskTotal] = Field(description="In dependency order.")
    code: list[Code]
    failed: list[OfTask]
    hidden_failures: list[OfTask] = Field(description="Tasks that failed in green runs.")
    retried: list[OfTask] = Field(description="Failed tries that were followed by a retry, a clear or a mark.")
    skipped_tasks: list[OfTask]
    spared_tasks: list[OfTask] = Field([], description="Left out, as marked “never re-run”.")
    other_runs: list[OfRuns] = Field(description="Runs that failed, and those that did not end by their own tasks.")
    notes: list[Note] = Field(description="What people wrote on its tasks in Airflow.")
    findings: list[Found]
    actions: list[Done]
    time: Time
    unknown: list[str] = Field(description="What the report cannot tell, and why.")


def report_of(backfill: Backfill) -> Report:
    """The report from what is stored now. Asking for it has the missing tasks and logs read."""
    backfill.ask_for_tasks()
    search, matrix = failures.ask_for_errors(backfill), stored_tasks.matrix_of(backfill)
    graph = backfill.dag.definition.graph

    def of_tasks(groups: list[failures.Group]) -> list[OfTask]:
        return [OfTask(task_id=each.task_id, error=each.error, **_dates(backfill, each.ordinals)) for each in groups]

    def in_state(state: TaskState) -> list[OfTask]:
        task_ids = graph.in_order(matrix.having(state))
        return [OfTask(task_id=each, **_dates(backfill, matrix.ordinals(each, state))) for each in task_ids]

    unknown = [f"Not checked: {kind.label.lower()} ({why})." for kind, why in blind_spots(backfill).items()]
    if not backfill.are_tasks_read:
        unknown.append("Not all of its tasks have been read, so a green run may hide a failure.")
    if search:
        unknown.append(f"Not all logs of failed tasks have been read. {search.problem}".strip())
    if backfill.deployment.is_stale or backfill.read_error:
        unknown.append("Airflow cannot be read just now, so this may be out of date.")
    report = Report(
        id=backfill.pk,
        name=str(backfill),
        deployment=backfill.deployment.name,
        dag_id=backfill.dag.name,
        is_ordered=backfill.is_ordered,
        origin=backfill.origin,
        chain=backfill.chain_id,
        status=backfill.status,
        verdict=backfill.status_label,
        is_final=not backfill.is_active and backfill.are_tasks_read,
        counts=backfill.counts,
        asked=_asked(backfill),
        tasks=[
            TaskTotal(task_id=task_id, succeeded=sum(map(matrix.rows[task_id].count, SUCCEEDED)))
            for task_id in graph.in_order(matrix.rows)
            if matrix.rows[task_id].strip(UNREAD + TaskState.KEPT) or TaskState.KEPT not in matrix.rows[task_id]
        ],
        code=_code(backfill),
        failed=of_tasks(failures.groups(backfill, matrix)),
        hidden_failures=of_tasks(failures.hidden_groups(backfill, matrix)),
        retried=of_tasks(failures.retried_groups(backfill)),
        skipped_tasks=in_state(TaskState.SKIPPED),
        spared_tasks=in_state(TaskState.KEPT),
        other_runs=_other_runs(backfill),
        notes=_notes(backfill),
        findings=[_found(each) for each in backfill.findings.order_by("opened_at", "pk").prefetch_related("repairs")],
        actions=[_done(each) for each in backfill.actions.filter(plan=None).order_by("pk")],
        time=_time(backfill, matrix),
        unknown=unknown,
    )
    return screen().model(report)


def _dates(backfill: Backfill, ordinals: Collection[int]) -> dict[str, Any]:
    return {"ordinals": sorted(ordinals), "dates": backfill.dates_of(ordinals)}


def _asked(backfill: Backfill) -> Asked:
    conf = json.loads(backfill.conf) if backfill.has_conf else {}
    return Asked(
        by=backfill.creator,
        at=backfill.created_at,
        why=backfill.launch_note,
        dates=_range(backfill),
        from_date=backfill.from_date,
        to_date=backfill.to_date,
        is_reversed=backfill.is_reversed,
        max_active_runs=backfill.max_active_runs,
        reprocess=backfill.reprocess,
        conf_keys=sorted(conf) if isinstance(conf, dict) else [],
        tasks=backfill.task_ids,
        pace=list(backfill.pace.sentences()),
        overruled=sorted(
            {*backfill.overruled, *(n for each in backfill.actions.all() for n in each.typed_arguments.overruled)}
        ),
    )


def _range(backfill: Backfill) -> str:
    if not backfill.total:
        return f"{wording.moment(backfill.from_date)} to {wording.moment(backfill.to_date)}"
    ends = sorted({1, backfill.total}, reverse=backfill.is_reversed)
    return " to ".join(backfill.dates_of([ordinal]) for ordinal in ends)


def _code(backfill: Backfill) -> list[Code]:
    bundles = backfill.task_columns.exclude(bundle_version="").values_list("bundle_version")
    bundles = bundles.annotate(n=Count("*"), first=Min("ordinal"), last=Max("ordinal")).order_by("first")
    versions: list[tuple[str, Iterable[Any]]] = [
        ("dag_version", outlines.outline_of(backfill).versions),
        ("bundle_version", bundles),
    ]
    return [
        Code(kind=kind, version=version, runs=runs, first=backfill.dates_of([first]), last=backfill.dates_of([last]))
        for kind, rows in versions
        for version, runs, first, last in rows
    ]


def _other_runs(backfill: Backfill) -> list[OfRuns]:
    plain = (Outcome.SUCCESS, Outcome.RUNNING, Outcome.QUEUED, Outcome.WAITING)
    found = defaultdict(list)
    rows = backfill.runs.exclude(outcome__in=plain)
    for ordinal, outcome, reason, kept in rows.values_list("ordinal", "outcome", "skip_reason", "kept_outcome"):
        detail = f"had {Outcome(kept).label}" if kept else reason if outcome == Outcome.SKIPPED else ""
        found[list(Outcome).index(Outcome(outcome)), f"{Outcome(outcome).label}{f' ({detail})' * bool(detail)}"].append(
            ordinal
        )
    return [OfRuns(what=what, **_dates(backfill, ordinals)) for (_, what), ordinals in sorted(found.items())]


def _notes(backfill: Backfill) -> list[Note]:
    tries = TaskTry.objects.filter(dag_run__places__in=backfill.runs.exclude(outcome__in=LOST)).exclude(note="")
    rows = (
        tries.values_list("dag_run__places__ordinal", "task_id", "note").distinct().order_by("dag_run__places__ordinal")
    )
    return [
        Note(task_id=task_id, date=backfill.dates_of([ordinal]), text=text)
        for ordinal, task_id, text in rows[:MOST_NOTES]
    ]


def _found(finding: Finding) -> Found:
    state, at, by = "open", None, ""
    if finding.repaired_at:
        state, at, by = "repaired", finding.repaired_at, next((each.created_by for each in finding.repairs.all()), "")
    elif finding.can_be_reopened:
        state, at, by = "acknowledged", finding.acknowledged_at, finding.acknowledged_by
    elif finding.resolved_at:
        state, at = "resolved", finding.resolved_at
    return Found(
        id=finding.pk,
        kind=finding.kind,
        severity=finding.severity,
        summary=finding.summary,
        opened_at=finding.opened_at,
        state=state,
        settled_at=at,
        settled_by=by,
    )


def _done(action: Action) -> Done:
    return Done(
        id=action.pk,
        what=action.kind_label,
        by=action.created_by,
        at=action.created_at,
        state=action.state,
        message=action.message,
    )


def _time(backfill: Backfill, matrix: TaskMatrix) -> Time:
    timing = timing_of(matrix, backfill.dag.scheduled_run_seconds())
    longer, shorter = (Dates(**_dates(backfill, each)) if each else None for each in (timing.longer, timing.shorter))
    return Time(
        ended_at=backfill.ended_at,
        seconds=(backfill.ended_at - backfill.created_at).total_seconds() if backfill.ended_at else None,
        task_seconds={share.name: share.time.total_seconds() for share in timing.shares},
        slowest=[
            Slow(task_id=each.task_id, seconds=each.total.total_seconds(), mean_seconds=each.mean.total_seconds())
            for each in timing.slowest
        ],
        usual_run_seconds=None if timing.usual is None else timing.usual.total_seconds(),
        far_longer=longer,
        far_shorter=shorter,
    )
