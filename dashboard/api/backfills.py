from datetime import datetime
from typing import Annotated, Any, Literal

from django.db.models import QuerySet
from django.http import HttpRequest
from ninja import Field, Router, Schema
from ninja.pagination import paginate
from pydantic import AliasChoices

from backfills import actions
from backfills.models import Action, Backfill, BackfillRun
from backfills.models.action import ActionKind
from backfills.models.action_json import StartFrom
from backfills.models.backfill_queries import BackfillQuerySet
from backfills.pacing import trials
from backfills.pacing.pace import Pace
from backfills.planning.checks import MOST_RUNS
from backfills.planning.request import HIGHEST_COUNT
from backfills.progress.forecast import Forecast
from backfills.progress.outcomes import Outcome
from backfills.progress.status import Status
from backfills.records import Origin
from dashboard.api.actions import ActionOut
from dashboard.api.common import (
    Accepted,
    Body,
    Cancel,
    Id,
    NewPace,
    Paging,
    RerunIn,
    Text,
    accepted,
    narrowed,
    one,
    reads,
    writes,
)
from dashboard.presenters.progress import Progress

router = Router(tags=["backfills"])


class ForecastOut(Schema):
    runs_per_hour: float
    earliest: datetime
    likely: datetime
    latest: datetime


class WaitOut(Schema):
    cause: str
    sentence: str
    remedy: str
    is_blocked: bool


class PaceOut(Schema):
    start_at: datetime | None
    window: str
    finish_in_window: bool
    try_first: int
    yield_to_schedule: bool
    stop_rate: str

    @staticmethod
    def resolve_stop_rate(pace: Pace) -> str:
        return str(pace.stop_rate or "")


class BackfillOut(Schema):
    id: int
    deployment: str = Field(validation_alias="deployment.name")
    dag_id: str = Field(validation_alias="dag.name")
    airflow_id: int | None = Field(description="Null unless it is native.")
    origin: Origin = Origin.NATIVE
    is_ordered: bool
    chain: int | None = Field(None, validation_alias="chain_id", description="The chain that it is part of.")
    status: Status = Field(description="Derived from its runs.")
    caveat: str = Field("", description="`hidden_failure` or `nothing_ran` if green runs left work undone, else empty.")
    are_tasks_read: bool = Field(False, description="Until it is true, an empty `caveat` says nothing.")
    airflow_disagrees: str = Field(description="What Airflow says instead, or empty.")
    is_active: bool
    is_paused: bool
    halt_reason: str
    from_date: datetime
    to_date: datetime
    is_reversed: bool
    max_active_runs: int
    stop_after_failures: int | None = Field(None, description="0: never. Null unless it is ordered.")
    pace: PaceOut | None = Field(None, description="When it may release its dates. Null unless it is ordered.")
    trial: list[str] = Field([], description="While it waits for `continue`: results, times and the new estimate.")
    reprocess: str
    tasks: list[str] | None = Field(None, validation_alias="task_ids", description="Those that it runs. Null: all.")
    total: int
    remaining: int
    counts: dict[str, int] = Field(description="Runs by outcome.")
    created_by: str = Field(validation_alias=AliasChoices("creator", "created_by"))
    created_at: datetime
    wait: WaitOut | None = Field(description="Why its next run has not started.")
    forecast: ForecastOut | None = Field(description="When it will end.")
    ended_at: datetime | None
    mirrored_at: datetime | None = Field(validation_alias="deployment.mirrored_at")

    @staticmethod
    def resolve_stop_after_failures(backfill: Backfill) -> int | None:
        return backfill.failure_limit if backfill.is_ordered else None

    @staticmethod
    def resolve_is_paused(backfill: Backfill) -> bool:
        return backfill.status == Status.PAUSED if backfill.is_followed else backfill.is_paused

    @staticmethod
    def resolve_pace(backfill: Backfill) -> Pace | None:
        return backfill.pace if backfill.is_ordered else None

    @staticmethod
    def resolve_trial(backfill: Backfill) -> list[str]:
        return trials.lines(backfill) if trials.awaits_consent(backfill) else []

    @staticmethod
    def resolve_forecast(backfill: Backfill) -> Forecast | None:
        return Progress.of(backfill).forecast


class RunOut(Schema):
    ordinal: int
    logical_date: datetime | None
    partition_key: str | None
    run_id: str | None
    outcome: Outcome
    kept_outcome: str = Field("", description="How it had ended before it was deleted or taken over, or empty.")
    skip_reason: str
    queued_at: datetime | None
    start_date: datetime | None
    end_date: datetime | None

    @staticmethod
    def resolve_partition_key(run: BackfillRun) -> str | None:
        return run.partition_key or None

    @staticmethod
    def resolve_run_id(run: BackfillRun) -> str | None:
        return run.dag_run.run_id if run.dag_run else None


class Retry(RerunIn):
    start_from: Literal["failed_tasks", "first_task"] = "first_task"
    ordinals: Annotated[list[Id], Field(max_length=MOST_RUNS)] | None = Field(
        None, description="Left out: every failed and cancelled run."
    )


class Cap(Body):
    max_active_runs: int = Field(ge=1, le=HIGHEST_COUNT)


class StopRule(Body):
    stop_after_failures: int = Field(ge=0, le=HIGHEST_COUNT, description="0: never.")


def _backfills() -> BackfillQuerySet:
    return Backfill.objects.for_a_list().select_related("dag", "deployment").order_by("-created_at", "-pk")


@router.get("/backfills", response=reads(list[BackfillOut]), summary="List backfills, newest first")
@paginate(Paging)
def backfills(
    request: HttpRequest,
    deployment: Text | None = None,
    dag_id: Text | None = None,
    airflow_id: Id | None = None,
    status: Status | None = None,
    origin: Literal["native", "ordered", "catchup", "clear", "all"] | None = None,
) -> QuerySet[Backfill]:
    """Without `origin`, it lists the native and the ordered ones."""
    rows = _backfills().visible_to(request.user)
    if origin != "all":
        rows = rows.of_origin(Origin(origin)) if origin else rows.requested()
    return narrowed(rows, deployment__name=deployment, dag__name=dag_id, airflow_id=airflow_id, status=status)


@router.get("/backfills/{int:id}", response=reads(BackfillOut), summary="Get a backfill")
def backfill(request: HttpRequest, id: int) -> Backfill:
    return one(_backfills(), pk=id)


@router.get("/backfills/{int:id}/runs", response=reads(list[RunOut]), summary="List its runs by ordinal")
@paginate(Paging)
def runs(request: HttpRequest, id: int, outcome: Outcome | None = None) -> QuerySet[BackfillRun]:
    rows = one(_backfills(), pk=id).runs.select_related("dag_run").defer("history").order_by("ordinal")
    return narrowed(rows, outcome=outcome)


def _control(request: HttpRequest, pk: int, kind: ActionKind, **arguments: Any) -> Accepted[Action]:
    return accepted(actions.control(one(_backfills(), pk=pk), kind, user=request.user.get_username(), **arguments))


@router.post("/backfills/{int:id}/pause", response=writes(ActionOut), summary="Pause")
def pause(request: HttpRequest, id: int) -> Accepted[Action]:
    return _control(request, id, ActionKind.PAUSE)


@router.post("/backfills/{int:id}/resume", response=writes(ActionOut), summary="Resume")
def resume(request: HttpRequest, id: int) -> Accepted[Action]:
    return _control(request, id, ActionKind.RESUME)


@router.post("/backfills/{int:id}/cancel", response=writes(ActionOut), summary="Cancel")
def cancel(request: HttpRequest, id: int, body: Cancel = Cancel()) -> Accepted[Action]:  # noqa: B008
    return _control(request, id, body.kind)


@router.post("/backfills/{int:id}/continue", response=writes(ActionOut), url_name="continue", summary="Continue")
def go_on(request: HttpRequest, id: int) -> Accepted[Action]:
    """Lets a backfill that tries some dates first go on with the others."""
    return _control(request, id, ActionKind.CONTINUE)


@router.post("/backfills/{int:id}/set_pace", response=writes(ActionOut), summary="Change when it releases its dates")
def set_pace(request: HttpRequest, id: int, body: NewPace) -> Accepted[Action]:
    found = one(_backfills(), pk=id)
    return _control(request, id, ActionKind.SET_PACE, pace=body.applied_to(found.pace, found.deployment.airflow_now()))


@router.post("/backfills/{int:id}/retry", response=writes(ActionOut), summary="Retry failed and cancelled runs")
def retry(request: HttpRequest, id: int, body: Retry) -> Accepted[Action]:
    options = body.as_options().model_copy(update={"start_from": StartFrom(body.start_from)})
    ordinals = None if body.ordinals is None else set(body.ordinals)
    return _control(request, id, ActionKind.RETRY, ordinals=ordinals, options=options)


@router.post("/backfills/{int:id}/skip", response=writes(ActionOut), summary="Let a stopped ordered backfill go on")
def skip(request: HttpRequest, id: int) -> Accepted[Action]:
    return _control(request, id, ActionKind.SKIP)


@router.post("/backfills/{int:id}/set_cap", response=writes(ActionOut), summary="Change an ordered backfill's cap")
def set_cap(request: HttpRequest, id: int, body: Cap) -> Accepted[Action]:
    return _control(request, id, ActionKind.SET_CAP, cap=body.max_active_runs)


@router.post("/backfills/{int:id}/set_stop_rule", response=writes(ActionOut), summary="Change when it stops")
def set_stop_rule(request: HttpRequest, id: int, body: StopRule) -> Accepted[Action]:
    return _control(request, id, ActionKind.SET_STOP_RULE, stop_after_failures=body.stop_after_failures)
