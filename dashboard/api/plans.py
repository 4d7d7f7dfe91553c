import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal

from django.contrib.auth.models import User
from django.db import transaction
from django.http import HttpRequest
from ninja import Field, Router, Schema
from ninja.errors import HttpError
from ninja.pagination import paginate
from ninja.params.functions import Header
from pydantic import ValidationInfo, field_validator

from backfills import actions
from backfills.errors import PlainError
from backfills.linking.reach import Member, Touched
from backfills.models import Action, Deployment, Plan
from backfills.models.plan import PlanState
from backfills.planning.date_list import MOST_DATES
from backfills.planning.facts import PlanIssue, Step
from backfills.planning.request import DEFAULT_CAP, HIGHEST_COUNT, NAME_FIELDS, ON_LATEST, TYPED_ON_LATEST, Blocked
from backfills.planning.selection import MOST_NAMES
from dashboard.api.actions import ActionOut
from dashboard.api.common import Accepted, Body, PaceIn, Paging, Text, accepted, one, reads, writes
from dashboard.models import LaunchKey
from dashboard.roles import user_of

router = Router(tags=["plans"])

EXAMPLE = {"deployment": "production", "dag_id": "orders", "from_date": "2025-01-01", "to_date": "2025-01-31"}
KEY = r"^[ -~]{1,200}$"
_SWITCHES = ("downstream_tasks", "use_all_slots", "with_downstream", "with_missing_upstream", "queue")


class PlanIn(PaceIn):
    model_config = {"json_schema_extra": {"examples": [{**EXAMPLE}]}}

    deployment: Text
    dag_id: Text
    mode: Literal["native", "ordered", "mark_success", "auto"] = Field(
        "native", description="Left out, it is ordered where tasks are to be left out. `auto` chooses as the form does."
    )
    from_date: Text = ""
    to_date: Text = Field("", description="A date alone includes that whole day.")
    dates: list[Text] = Field([], max_length=MOST_DATES, description="Ordered only: these dates instead of a range.")
    zone: Text = Field("UTC", description="Of dates that name none.")
    direction: Literal["forward", "reverse"] = "forward"
    max_active_runs: int = Field(DEFAULT_CAP, ge=1, le=HIGHEST_COUNT)
    reprocess: Literal["none", "failed", "completed"] = Field(
        "none", description="With `tasks`, completed if left out."
    )
    tasks: list[Text] = Field([], max_length=MOST_NAMES, description="Run only these: task ids, groups or globs.")
    downstream_tasks: bool = Field(False, description="With all that is downstream of `tasks`.")
    except_tasks: list[Text] = Field([], max_length=MOST_NAMES)
    overrule_never_rerun: list[Text] = Field([], max_length=MOST_NAMES, description="Marked tasks to run all the same.")
    with_downstream: bool = Field(False, description="A chain: with every DAG that is built from these dates.")
    with_dags: list[Text] = Field([], max_length=MOST_NAMES, description="A chain: with these, and those between.")
    with_missing_upstream: bool = Field(False, description="A chain: with inputs that are missing, failed or stale.")
    conf: dict[str, Any] = {}
    run_on_latest: bool | None = None
    stop_after_failures: int | None = Field(None, ge=0, le=HIGHEST_COUNT)
    use_all_slots: bool = False
    queue: bool = Field(False, description="If the DAG is busy, wait for it instead of being blocked.")
    note: Text = ""

    @field_validator(*NAME_FIELDS)
    @classmethod
    def _none_is_empty(cls, names: list[str], about: ValidationInfo) -> list[str]:
        """An unset variable in a script must not turn one task into all."""
        if not all(re.search(r"[\w*?]", name) for name in names):
            raise ValueError(f"The name of a {'DAG' if about.field_name == 'with_dags' else 'task'} is empty.")
        return names

    def as_typed(self) -> dict[str, str]:
        """As the form would send it, for the one parser."""
        conf = json.dumps(self.conf, sort_keys=True, ensure_ascii=False, separators=(",", ":"))
        return {
            **self.model_dump(include={"from_date", "to_date", "zone", "direction", "note"}),
            **self.model_dump(include={"mode", "reprocess"}, exclude_unset=True),
            **{name: "\n".join(getattr(self, name)) for name in NAME_FIELDS},
            **{name: "yes" if getattr(self, name) else "" for name in _SWITCHES},
            **self.typed_pace(),
            "dag": self.dag_id,
            "dates": "\n".join(self.dates),
            "max_active_runs": str(self.max_active_runs),
            "conf": conf if self.conf else "",
            "run_on_latest": TYPED_ON_LATEST[self.run_on_latest],
            "stop_after_failures": "" if self.stop_after_failures is None else str(self.stop_after_failures),
        }


def field_of(remark: PlanIssue) -> str:
    return "dag_id" if remark.field == "dag" else remark.field


class RemarkOut(Schema):
    field: str
    code: str
    message: str = Field(validation_alias="text")
    offer: dict[str, Any] | None = Field(None, description="Fields of the request that would settle it.")

    resolve_field = staticmethod(field_of)

    @staticmethod
    def resolve_offer(issue: PlanIssue) -> dict[str, Any] | None:
        if not issue.offer:
            return None
        named: dict[str, Any] = {"dag_id" if name == "dag" else name: value for name, value in issue.offer.items()}
        named |= {name: value.split() for name, value in issue.offer.items() if name in NAME_FIELDS}
        named |= {name: bool(value) for name, value in issue.offer.items() if name in _SWITCHES}
        if "max_active_runs" in named:
            named["max_active_runs"] = int(named["max_active_runs"])
        if "run_on_latest" in named:
            named["run_on_latest"] = ON_LATEST.get(named["run_on_latest"])
        return {name: value if value != "" else PlanIn.model_fields[name].default for name, value in named.items()}


class TouchedOut(Schema):
    dag_id: str
    dates: int
    message: str = Field(validation_alias="text")
    offer: dict[str, Any] | None = Field(None, description="Fields of the request that would include them.")

    @staticmethod
    def resolve_offer(touched: Touched) -> dict[str, Any] | None:
        return RemarkOut.resolve_offer(touched.remark)


class TriggeredOut(Schema):
    dag_id: str
    upstream_dag_id: str = Field(validation_alias="source")
    message: str = Field(validation_alias="text")


class MemberOut(Schema):
    dag_id: str
    counts: dict[str, int]
    tasks: list[str] | None = Field(description="Those that run where a date has a run. Null: all.")

    @staticmethod
    def resolve_tasks(member: Member) -> list[str] | None:
        return member.tasks.to_run or None


class OtherCapOut(Schema):
    max_active_runs: int
    seconds: float


class EstimateOut(Schema):
    low_seconds: float = Field(description="Of work, without waiting for a start or a window.")
    high_seconds: float
    earliest_end: datetime = Field(description="Were it launched now, with such waiting.")
    latest_end: datetime
    task_hours: float | None
    limit: str = Field(description="A sentence on what sets its pace, or empty.")
    other_caps: list[OtherCapOut]


class PlanOut(Schema):
    id: int
    state: PlanState = Field(description="Poll until it is no longer `building`.")
    deployment: str = Field(validation_alias="deployment.name")
    dag_id: str = Field(validation_alias="request.dag_id")
    mode: str = Field(validation_alias="request.mode")
    blockers: list[RemarkOut] = Field(validation_alias="blocker_remarks")
    warnings: list[RemarkOut] = Field(validation_alias="warning_remarks")
    risk: str = Field(description="If not empty, the launch needs `accepts_risk`.")
    counts: dict[str, int] = Field(description="Dates by what happens to them.")
    task_count: int = Field(validation_alias="task_total")
    tasks: list[str] | None = Field(None, description="Those that run, in dependency order. Null: all.")
    kept_tasks: list[str] = Field([], validation_alias="tasks.not_to_run")
    spared_tasks: dict[str, int] = Field(
        {}, validation_alias="tasks.spared", description="By task marked “never re-run”, the dates it is left out on."
    )
    needs: list[TouchedOut] = Field([], validation_alias="reach.needs", description="Missing, failed or stale inputs.")
    makes_stale: list[TouchedOut] = Field([], validation_alias="reach.stale")
    triggers: list[TriggeredOut] = Field([], validation_alias="reach.triggered", description="What Airflow will run.")
    chain: list[MemberOut] = Field([], validation_alias="reach.members", description="The other DAGs that it runs.")
    code: str = Field("", description="A sentence on the version of the DAG that re-runs use.")
    mode_reason: str = Field("", validation_alias="request.mode_reason", description="Why, if the mode was chosen.")
    estimated_seconds: float | None = Field(validation_alias="seconds")
    estimate: EstimateOut | None = Field(None, validation_alias="estimate_json")
    besides: str = Field("", description="What its launch makes Airflow's scheduler do besides.")
    dag_zone: str | None = Field(None, description="The DAG's time zone; null where it is not known.")
    is_zone_inferred: bool = Field(False, description="If so, `dag_zone` only fits the dates that Airflow lists.")
    stop_after_failures: int = Field(0, validation_alias="request.failure_limit", description="0: it never stops.")
    created_by: str
    created_at: datetime

    @staticmethod
    def resolve_tasks(plan: Plan) -> list[str] | None:
        return plan.tasks.to_run or None

    @staticmethod
    def resolve_dag_zone(plan: Plan) -> str | None:
        return plan.dag_zone or None

    @staticmethod
    def resolve_counts(plan: Plan) -> dict[str, int]:
        return {step.value: plan.counts.get(step, 0) for step in Step}


class PlannedRunOut(Schema):
    ordinal: int
    logical_date: datetime | None
    ds: str | None = Field(None, description="What its tasks get as `ds`: the logical date's day in UTC.")
    partition_key: str | None
    step: Step
    reason: str | None


class Launch(Body):
    accepts_risk: bool = False


def deployment_for(request: HttpRequest, name: str, typed: Mapping[str, str]) -> Deployment:
    """The deployment of a request for a plan. Raises Blocked unless the caller may plan for its DAG."""
    deployment = Deployment.objects.visible_to(request.user).filter(name=name).first()
    if deployment is None:
        raise Blocked(PlanIssue("unknown_deployment", "deployment", f"There is no deployment {name!r}."))
    actions.require_rights(request.user, deployment, typed)
    return deployment


@router.post("/plans", response=writes(PlanOut), summary="Ask for a plan; nothing is changed in Airflow")
def plans(request: HttpRequest, body: PlanIn) -> Accepted[Plan]:
    typed = body.as_typed()
    deployment = deployment_for(request, body.deployment, typed)
    return accepted(actions.request_plan(deployment, typed, user=request.user.get_username()))


@router.get("/plans/{int:id}", response=reads(PlanOut), summary="Get a plan")
def plan(request: HttpRequest, id: int) -> Plan:
    return one(Plan.objects.select_related("deployment").defer("rows"), pk=id)


@router.get("/plans/{int:id}/runs", response=reads(list[PlannedRunOut]), summary="List its dates by ordinal")
@paginate(Paging)
def plan_runs(request: HttpRequest, id: int, dag_id: Text | None = None) -> list[dict[str, Any]]:
    """With `dag_id`, those of another DAG of its chain."""
    whole = one(Plan.objects.all(), pk=id).as_json()
    for part in (whole, *whole["chain"]):
        if dag_id in (None, part["dag_id"]):
            return list(part["runs"])
    raise HttpError(404, f"Plan {id} runs nothing of {dag_id!r}.")


@router.post("/plans/{int:id}/launch", response=writes(ActionOut), summary="Launch a plan")
def launch(
    request: HttpRequest,
    id: int,
    body: Launch = Launch(),  # noqa: B008
    key: str | None = Header(None, alias="Idempotency-Key", pattern=KEY),
) -> Accepted[Action]:
    """A plan has one launch, however often it is asked for. With a key, so has a script that plans again."""
    wanted = one(Plan.objects.select_related("deployment").defer("rows"), pk=id)
    # One transaction, so that a refused launch does not use its key up.
    with transaction.atomic():
        if key:
            stored, _ = LaunchKey.objects.get_or_create(user=key_owner(request), key=key, defaults={"plan": wanted})
            first = stored.plan
            if _asked(first) != _asked(wanted):
                raise PlainError(f"This Idempotency-Key has launched plan {first.pk}, which is another request.")
            wanted = first
        return accepted(actions.launch(wanted, user=request.user.get_username(), accepts_risk=body.accepts_risk))


def key_owner(request: HttpRequest) -> User | None:
    """None for the server's own shell, which has no account."""
    return user_of(request) if request.user.pk else None


def _asked(plan: Plan) -> object:
    """The same whether or not the defaults were spelt out."""
    return plan.deployment_id, {"mode": "native", "reprocess": plan.request.reprocess, **plan.typed}
