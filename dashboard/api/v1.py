from importlib.metadata import version
from typing import Any

from django import forms
from django.http import HttpRequest, HttpResponse
from ninja import Field, NinjaAPI, Schema, Swagger
from ninja.errors import HttpError, ValidationError
from ninja.renderers import JSONRenderer
from ninja.security import HttpBearer

from backfills.errors import NotAllowed, PlainError
from backfills.hiding import screen
from backfills.planning.request import Blocked
from backfills.rights import rights_of
from dashboard.api import (
    actions,
    alerts,
    backfills,
    chains,
    deployments,
    findings,
    links,
    marks,
    plans,
    previews,
    progress,
    tasks,
    teams,
)
from dashboard.api.common import reads
from dashboard.api.errors import Detail, error_response

DESCRIPTION = """\
Make a token on the dashboard's [Account page](/account/). It carries your role: a viewer reads, an operator also acts.
A member of a team gets only what concerns its DAGs.

A call that changes Airflow answers 202 with an action, which the loops carry out. Poll the action for its outcome.
`dag_id`, `run_id` and `airflow_id` are Airflow's ids. Every other id is backfillwatch's own.
"""


class Token(HttpBearer):
    """Only puts the scheme in the docs: `dashboard.auth.access` has already checked the token."""

    def __call__(self, request: HttpRequest) -> bool:
        return request.user.is_authenticated

    def authenticate(self, request: HttpRequest, token: str) -> bool:
        return self(request)


class ScreenedRenderer(JSONRenderer):
    def render(self, request: HttpRequest, data: Any, *, response_status: int) -> Any:
        return super().render(request, screen().data(data), response_status=response_status)


api = NinjaAPI(
    title="backfillwatch API",
    version="1",
    description=DESCRIPTION,
    urls_namespace="api",
    auth=Token(),
    renderer=ScreenedRenderer(),
    docs=Swagger({"validatorUrl": None}),
)
for module in (
    deployments,
    backfills,
    tasks,
    chains,
    progress,
    findings,
    plans,
    previews,
    marks,
    links,
    actions,
    alerts,
    teams,
):
    api.add_router("", module.router)


class Me(Schema):
    username: str
    role: str = Field(description="The highest that it has on any DAG.")
    teams: list[str] = []
    version: str = Field("", description="Of backfillwatch.")


@api.get("/me", response=reads(Me), tags=["tokens"], summary="Whose token this is")
def me(request: HttpRequest) -> Me:
    rights = rights_of(request.user)
    teams = [each.team for each in rights.grants]
    return Me(
        username=request.user.get_username(), role=rights.role.label, teams=teams, version=version("backfillwatch")
    )


def _refused(request: HttpRequest, error: Exception | type[Exception]) -> HttpResponse:
    if isinstance(error, HttpError):
        return error_response(error.status_code, error.message)
    if isinstance(error, Blocked):
        details = [Detail(field=plans.field_of(each), code=each.code, message=each.text) for each in error.blockers]
        return error_response(422, str(error), details)
    if isinstance(error, forms.ValidationError):
        faults = ((field, text) for field, texts in error.message_dict.items() for text in texts)
        details = [
            Detail(field=field.replace("__all__", "body"), code="invalid", message=text) for field, text in faults
        ]
        return error_response(422, "; ".join(f"{each.field}: {each.message}" for each in details), details)
    if isinstance(error, ValidationError):
        details = [Detail(field=_field(each["loc"]), code=each["type"], message=each["msg"]) for each in error.errors]
        return error_response(422, "; ".join(f"{each.field}: {each.message}" for each in details), details)
    return error_response(403 if isinstance(error, NotAllowed) else 409, str(error))


def _field(location: tuple[str | int, ...]) -> str:
    """From ("query", "limit") or ("body", "body", "dates", 0)."""
    return ".".join(map(str, location[2 if location[0] == "body" else 1 :])) or "body"


for kind in (HttpError, ValidationError, forms.ValidationError, PlainError):
    api.add_exception_handler(kind, _refused)
