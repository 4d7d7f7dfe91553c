"""Links between DAGs."""

from django.db.models import Q, QuerySet
from django.http import HttpRequest
from ninja import Field, Router, Schema, Status
from ninja.errors import HttpError
from ninja.pagination import paginate

from backfills.errors import PlainError
from backfills.linking import links as linking
from backfills.linking.date_rules import EXAMPLE, MOST_OFFSETS
from backfills.linking.strands import Strand, StrandKind
from backfills.models import Deployment, Link
from backfills.planning.selection import MOST_NAMES
from dashboard.api.common import Body, Paging, Text, narrowed, one, reads, writes

router = Router(tags=["links"])


class Pair(Body):
    deployment: Text
    upstream_dag_id: Text
    downstream_dag_id: Text

    def as_arguments(self, user: object) -> tuple[Deployment, str, str]:
        """Raises unless the user may change the link."""
        deployment = one(Deployment.objects.visible_to(user), name=self.deployment)
        linking.require_rights(user, deployment, self.upstream_dag_id, self.downstream_dag_id)
        return deployment, self.upstream_dag_id, self.downstream_dag_id


class LinkIn(Pair):
    offsets: list[Text] = Field(max_length=MOST_OFFSETS, description=f"Before the downstream date. {EXAMPLE}")
    upstream_tasks: list[Text] = Field([], max_length=MOST_NAMES, description="Left out: as found, or the whole run.")
    downstream_tasks: list[Text] = Field([], max_length=MOST_NAMES)


class StrandOut(Schema):
    kind: StrandKind
    upstream_tasks: list[str] = Field(description="Empty: the whole run.")
    downstream_tasks: list[str]
    offsets: list[str] | None = Field(description="Null if they are not known, or if Airflow triggers the DAG.")
    rule: str | None = Field(description="The same in words.")
    text: str = Field("", description="A sentence on its tasks and its rule.")
    how_known: str = Field(validation_alias="how")

    @staticmethod
    def resolve_offsets(strand: Strand) -> list[str] | None:
        return [str(each) for each in strand.rule.offsets] if strand.rule else None

    @staticmethod
    def resolve_rule(strand: Strand) -> str | None:
        return str(strand.rule) if strand.rule else None


class LinkOut(Schema):
    deployment: str = Field(validation_alias="deployment.name")
    upstream_dag_id: str = Field(validation_alias="upstream.name")
    downstream_dag_id: str = Field(validation_alias="downstream.name")
    is_off: bool
    is_declared: bool
    strands: list[StrandOut] = Field(description="One for each sensor, marker, trigger or asset.")


@router.get("/links", response=reads(list[LinkOut]), summary="List links between DAGs")
@paginate(Paging)
def links(request: HttpRequest, deployment: Text | None = None, dag_id: Text | None = None) -> QuerySet[Link]:
    """With both `deployment` and `dag_id`, a name that is not known is an error."""
    if deployment is not None and dag_id is not None:
        try:
            dag_id = linking.dag_named(one(Deployment.objects.visible_to(request.user), name=deployment), dag_id).name
        except PlainError as error:
            raise HttpError(404, str(error)) from None
    rows = Link.objects.visible_to(request.user).select_related("deployment", "upstream", "downstream").order_by("pk")
    rows = rows if dag_id is None else rows.filter(Q(upstream__name=dag_id) | Q(downstream__name=dag_id))
    return narrowed(rows, deployment__name=deployment)


@router.post("/links/declare", response=writes(LinkOut, 200), summary="Declare a link, or correct its rule")
def declare_link(request: HttpRequest, body: LinkIn) -> Link:
    tasks = {name: " ".join(getattr(body, name)) for name in ("upstream_tasks", "downstream_tasks")}
    deployment, upstream, downstream = body.as_arguments(request.user)
    return linking.declare(
        deployment, upstream, downstream, ", ".join(body.offsets), user=request.user.get_username(), **tasks
    )


@router.post("/links/switch_off", response=writes(LinkOut, 200), summary="Have plans and findings ignore a link")
def switch_off_link(request: HttpRequest, body: Pair) -> Link:
    return linking.switch_off(*body.as_arguments(request.user), user=request.user.get_username())


@router.post("/links/reset", response=writes(None, 204), summary="Forget what was said of a link")
def reset_link(request: HttpRequest, body: Pair) -> Status[None]:
    linking.reset(*body.as_arguments(request.user), user=request.user.get_username())
    return Status(204, None)
