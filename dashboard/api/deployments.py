from datetime import datetime
from typing import Annotated

from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.http import HttpRequest
from django.views.decorators.debug import sensitive_variables
from ninja import Field, Router, Schema, Status
from ninja.pagination import paginate

from backfills.linking import links
from backfills.models import Deployment
from backfills.models.deployment import ApiState
from dashboard.api.common import Body, Paging, Text, one, reads, writes
from scheduler.connecting import AnotherAirflow, BadConnection, Connection, save
from scheduler.loops import prune

router = Router(tags=["deployments"])


class DeploymentOut(Schema):
    name: str
    airflow_version: str
    api_url: str
    api_state: str = Field(
        "", description="`works`, `links_only` or `fails`. Empty with no API, or before its first test."
    )
    api_error: str = Field("", description="Why the API fails, beside a database that may still be read.")
    missing_rights: list[str] = Field([], description="What the API account may not do, and what to grant it.")
    is_watch_only: bool
    write_refusal: str = Field(description="Why nothing can be changed in it, or empty.")
    mirrored_at: datetime | None = Field(description="When it was last read. All its data is this old.")
    is_stale: bool
    error: str
    unread_note: str = Field("", description="What of it cannot be read while the rest can, and why. Or empty.")
    links_note: str = Field("", description="Why few of its links can be found, or empty.")

    @staticmethod
    def resolve_missing_rights(deployment: Deployment) -> list[str]:
        return list(deployment.missing_rights.values())

    @staticmethod
    def resolve_links_note(deployment: Deployment) -> str:
        return links.BY_API_ALONE if deployment.is_api_only else ""

    @staticmethod
    def resolve_api_state(deployment: Deployment) -> str:
        """By the API alone, each read is its test."""
        if deployment.is_api_only and (deployment.error or deployment.mirrored_at):
            return ApiState.FAILS if deployment.error else ApiState.WORKS
        return deployment.api_state


Secret = Annotated[str, Field(max_length=100_000, pattern=r"^[^\x00]*$")]


class ConnectionIn(Body):
    """What is left out stays as it is stored. No secret is ever given back."""

    database_url: Secret | None = None
    drops_database: bool = Field(False, description="Forget the database, and use the API alone.")
    api_url: Annotated[Text, Field(max_length=500)] | None = None
    api_username: Annotated[Text, Field(max_length=250)] | None = None
    api_password: Secret | None = None
    api_token: Secret | None = None
    api_ca: Secret | None = Field(None, description="PEM text.")
    is_watch_only: bool | None = None
    accepts_another_airflow: bool = Field(False, description="Go on even if that deletes the history.")


class Connected(Schema):
    deployment: DeploymentOut
    caveat: str


@router.get("/deployments", response=reads(list[DeploymentOut]), summary="List deployments")
@paginate(Paging)
def deployments(request: HttpRequest) -> QuerySet[Deployment]:
    return Deployment.objects.visible_to(request.user)


@router.get("/deployments/{name}", response=reads(DeploymentOut), summary="Get a deployment")
def deployment(request: HttpRequest, name: str) -> Deployment:
    return one(Deployment.objects.all(), name=name)


@router.post("/deployments/{name}/connect", response=writes(Connected, 200), summary="Connect it, or change how")
@sensitive_variables()
def connect(request: HttpRequest, name: Text, body: ConnectionIn) -> dict[str, object]:
    """It is saved only if it works. Sending the same again changes nothing."""
    try:
        return save(Connection(name=name, **body.model_dump()))._asdict()
    except AnotherAirflow:
        raise
    except BadConnection as error:
        raise ValidationError({error.field_name: str(error)}) from None


@router.post("/deployments/{name}/remove", response=writes(None, 204), summary="Remove it, with its history")
def remove_deployment(request: HttpRequest, name: Text) -> Status[None]:
    prune.remove(one(Deployment.objects.filter(removal=None), name=name), user=request.user.get_username())
    return Status(204, None)
