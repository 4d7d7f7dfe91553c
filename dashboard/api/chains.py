from datetime import datetime
from typing import Any, Literal

from django.db.models import QuerySet
from django.http import HttpRequest
from ninja import Field, Router, Schema, Status
from ninja.pagination import paginate

from backfills.linking import chain_report
from backfills.linking.chain_report import ChainReport
from backfills.linking.chains import control
from backfills.models import Action, Chain, Dag
from backfills.models.action import ActionKind
from backfills.models.action_json import RerunOptions, StartFrom
from backfills.models.chain import ChainQuerySet
from backfills.progress.status import Status as Standing
from dashboard.api.actions import ActionOut
from dashboard.api.backfills import BackfillOut
from dashboard.api.common import Body, Cancel, NewPace, Paging, Text, narrowed, one, reads, writes

router = Router(tags=["chains"])


class ChainOut(Schema):
    id: int
    deployment: str = Field(validation_alias="deployment.name")
    dag_id: str = Field(validation_alias="root.dag.name", description="The DAG that was asked for.")
    status: Standing
    is_active: bool
    has_undone_work: bool = Field(description="Whether one of its backfills has a `caveat`.")
    counts: dict[str, int] = Field(description="The runs of all its backfills, by outcome.")
    backfills: list[BackfillOut] = Field(
        validation_alias="shown_members", description="Each after those that it reads."
    )
    hidden_dags: int = Field(0, description="How many more it has, which you may not see.")
    held: list[str] = Field(description="A sentence for each DAG that has dates whose inputs did not succeed.")
    triggered: list[str] = Field(description="A sentence for each DAG that Airflow triggers.")
    created_by: str = Field(validation_alias="root.created_by")
    created_at: datetime
    likely_end: datetime | None
    ended_at: datetime | None

    resolve_held = staticmethod(chain_report.held_lines)
    resolve_triggered = staticmethod(chain_report.triggered_lines)


class ChainRetry(Body):
    start_from: Literal["failed_tasks", "first_task"] = "first_task"
    run_on_latest_version: bool | None = Field(default=None, description="Left out: as the chain has it.")


def _chains() -> ChainQuerySet:
    return Chain.objects.select_related("deployment", "root__dag").order_by("-pk")


@router.get("/chains", response=reads(list[ChainOut]), summary="List chains, newest first")
@paginate(Paging)
def chains(
    request: HttpRequest, deployment: Text | None = None, dag_id: Text | None = None, status: Standing | None = None
) -> QuerySet[Chain]:
    """A chain is made by launching a plan that has `with_downstream`, `with_dags` or `with_missing_upstream`."""
    rows = _chains().visible_to(request.user)
    if dag_id is not None:
        rows = rows.filter(backfills__dag__in=Dag.objects.visible_to(request.user).filter(name=dag_id))
    return narrowed(rows, deployment__name=deployment, status=status)


@router.get("/chains/{int:id}", response=reads(ChainOut), summary="Get a chain")
def chain(request: HttpRequest, id: int) -> Chain:
    return one(_chains(), pk=id)


@router.get("/chains/{int:id}/report", response=reads(ChainReport), url_name="chain_report", summary="Get its report")
def report(request: HttpRequest, id: int) -> ChainReport:
    return chain_report.report_on(one(_chains(), pk=id))


def _control(request: HttpRequest, pk: int, kind: ActionKind, **arguments: Any) -> Status[list[Action]]:
    return Status(202, control(one(_chains(), pk=pk), kind, user=request.user.get_username(), **arguments))


@router.post("/chains/{int:id}/pause", response=writes(list[ActionOut]), summary="Pause")
def pause_chain(request: HttpRequest, id: int) -> Status[list[Action]]:
    return _control(request, id, ActionKind.PAUSE)


@router.post("/chains/{int:id}/resume", response=writes(list[ActionOut]), summary="Resume")
def resume_chain(request: HttpRequest, id: int) -> Status[list[Action]]:
    return _control(request, id, ActionKind.RESUME)


@router.post("/chains/{int:id}/cancel", response=writes(list[ActionOut]), summary="Cancel")
def cancel_chain(request: HttpRequest, id: int, body: Cancel = Cancel()) -> Status[list[Action]]:  # noqa: B008
    return _control(request, id, body.kind)


@router.post("/chains/{int:id}/continue", response=writes(list[ActionOut]), summary="Continue after its trial")
def continue_chain(request: HttpRequest, id: int) -> Status[list[Action]]:
    return _control(request, id, ActionKind.CONTINUE)


@router.post("/chains/{int:id}/set_pace", response=writes(list[ActionOut]), summary="Change when it releases its dates")
def pace_chain(request: HttpRequest, id: int, body: NewPace) -> Status[list[Action]]:
    found = one(_chains(), pk=id)
    return _control(request, id, ActionKind.SET_PACE, pace=body.applied_to(found.pace, found.deployment.airflow_now()))


@router.post("/chains/{int:id}/skip", response=writes(list[ActionOut]), summary="Let its stopped backfills go on")
def skip_chain(request: HttpRequest, id: int) -> Status[list[Action]]:
    return _control(request, id, ActionKind.SKIP)


@router.post("/chains/{int:id}/retry", response=writes(list[ActionOut]), summary="Retry failed and cancelled dates")
def retry_chain(request: HttpRequest, id: int, body: ChainRetry = ChainRetry()) -> Status[list[Action]]:  # noqa: B008
    options = RerunOptions(start_from=StartFrom(body.start_from), run_on_latest=body.run_on_latest_version)
    return _control(request, id, ActionKind.RETRY, options=options)
