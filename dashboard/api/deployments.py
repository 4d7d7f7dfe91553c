from datetime import datetime

from django.db.models import QuerySet
from django.http import HttpRequest
from ninja import Field, Router, Schema
from ninja.pagination import paginate

from backfills.models import Deployment
from backfills.models.deployment import ApiState
from dashboard.api.common import Paging, one, reads

router = Router(tags=["deployments"])


class DeploymentOut(Schema):
    name: str
    airflow_version: str
    api_url: str
    api_state: str = Field(
        "", description="`works`, `links_only` or `fails`. Empty with no API, or before its first test."
    )
    api_error: str = Field("", description="Why the API fails, beside a database that may still be read.")
    is_watch_only: bool
    write_refusal: str = Field(description="Why nothing can be changed in it, or empty.")
    mirrored_at: datetime | None = Field(description="When it was last read. All its data is this old.")
    is_stale: bool
    error: str
    unread_note: str = Field("", description="What of it cannot be read while the rest can, and why. Or empty.")

    @staticmethod
    def resolve_api_state(deployment: Deployment) -> str:
        """By the API alone, each read is its test."""
        if deployment.is_api_only and (deployment.error or deployment.mirrored_at):
            return ApiState.FAILS if deployment.error else ApiState.WORKS
        return deployment.api_state


@router.get("/deployments", response=reads(list[DeploymentOut]), summary="List deployments")
@paginate(Paging)
def deployments(request: HttpRequest) -> QuerySet[Deployment]:
    return Deployment.objects.all()


@router.get("/deployments/{name}", response=reads(DeploymentOut), summary="Get a deployment")
def deployment(request: HttpRequest, name: str) -> Deployment:
    return one(Deployment.objects.all(), name=name)
