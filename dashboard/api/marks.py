"""The tasks that are marked "never re-run"."""

from datetime import datetime

from django.db.models import QuerySet
from django.http import HttpRequest
from ninja import Field, Router, Schema, Status
from ninja.pagination import paginate

from backfills import never_rerun
from backfills.errors import NotAllowed
from backfills.models import Dag, NeverRerun
from backfills.models.never_rerun import NeverRerunQuerySet
from dashboard.api.common import Body, Paging, Text, narrowed, one, reads, writes

router = Router(tags=["never re-run"])


class MarkIn(Body):
    deployment: Text
    dag_id: Text
    task: Text = Field(description="A task id, a group or a glob.")
    reason: Text


class MarkOut(Schema):
    id: int
    deployment: str = Field(validation_alias="dag.deployment.name")
    dag_id: str = Field(validation_alias="dag.name")
    task_id: str
    reason: str
    created_by: str
    created_at: datetime


def _marks() -> NeverRerunQuerySet:
    return NeverRerun.objects.select_related("dag__deployment").order_by("pk")


@router.get("/marks", response=reads(list[MarkOut]), summary="List the tasks marked “never re-run”")
@paginate(Paging)
def marks(request: HttpRequest, deployment: Text | None = None, dag_id: Text | None = None) -> QuerySet[NeverRerun]:
    return narrowed(_marks().visible_to(request.user), dag__deployment__name=deployment, dag__name=dag_id)


@router.post("/marks/add", response=writes(list[MarkOut], 200), summary="Mark a task “never re-run”")
def mark_task(request: HttpRequest, body: MarkIn) -> list[NeverRerun]:
    dag = one(Dag.objects.visible_to(request.user), name=body.dag_id, deployment__name=body.deployment)
    if not Dag.objects.operable_by(request.user).filter(pk=dag.pk).exists():
        raise NotAllowed("This needs the operator role on that DAG.")
    return never_rerun.mark(dag, body.task, body.reason, user=request.user.get_username())


@router.delete("/marks/{int:id}", response=writes(None, 204), summary="Allow re-runs of a task again")
def mark(request: HttpRequest, id: int) -> Status[None]:
    found = one(_marks(), pk=id)
    never_rerun.unmark(found.dag, found.task_id, user=request.user.get_username())
    return Status(204, None)
