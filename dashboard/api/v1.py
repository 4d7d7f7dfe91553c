from django.http import HttpRequest, HttpResponse
from ninja import NinjaAPI, Schema, Swagger
from ninja.errors import HttpError, ValidationError
from ninja.security import HttpBearer

from backfills.errors import PlainError
from backfills.planning.request import Blocked
from dashboard.api import actions, backfills, chains, deployments, findings, links, marks, plans, tasks
from dashboard.api.common import reads
from dashboard.api.errors import Detail, error_response
from dashboard.roles import role_of

DESCRIPTION = """\
Make a token on the dashboard's [Account page](/account/). It carries your role: a viewer reads, an operator also acts.

A call that changes Airflow answers 202 with an action, which the loops carry out. Poll the action for its outcome.
`dag_id`, `run_id` and `airflow_id` are Airflow's ids. Every other id is backfillwatch's own.
"""


class Token(HttpBearer):
    """Only puts the scheme in the docs: `dashboard.auth.access` has already checked the token."""

    def __call__(self, request: HttpRequest) -> bool:
        return request.user.is_authenticated

    def authenticate(self, request: HttpRequest, token: str) -> bool:
        return self(request)


api = NinjaAPI(
    title="backfillwatch API",
    version="1",
    description=DESCRIPTION,
    urls_namespace="api",
    auth=Token(),
    docs=Swagger({"validatorUrl": None}),
)
for module in (deployments, backfills, tasks, chains, findings, plans, marks, links, actions):
    api.add_router("", module.router)


class Me(Schema):
    username: str
    role: str


@api.get("/me", response=reads(Me), tags=["tokens"], summary="Whose token this is")
def me(request: HttpRequest) -> Me:
    return Me(username=request.user.get_username(), role=role_of(request.user).label)


def _refused(request: HttpRequest, error: Exception | type[Exception]) -> HttpResponse:
    if isinstance(error, HttpError):
        return error_response(error.status_code, error.message)
    if isinstance(error, Blocked):
        details = [Detail(field=plans.field_of(each), code=each.code, message=each.text) for each in error.blockers]
        return error_response(422, str(error), details)
    if isinstance(error, ValidationError):
        details = [Detail(field=_field(each["loc"]), code=each["type"], message=each["msg"]) for each in error.errors]
        return error_response(422, "; ".join(f"{each.field}: {each.message}" for each in details), details)
    return error_response(409, str(error))


def _field(location: tuple[str | int, ...]) -> str:
    """From ("query", "limit") or ("body", "body", "dates", 0)."""
    return ".".join(map(str, location[2 if location[0] == "body" else 1 :])) or "body"


for kind in (HttpError, ValidationError, PlainError):
    api.add_exception_handler(kind, _refused)
