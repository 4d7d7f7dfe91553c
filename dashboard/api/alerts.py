"""Subscriptions and silences."""

from datetime import datetime, timedelta
from typing import Any, Literal

from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.forms import BaseForm
from django.http import HttpRequest
from django.utils import timezone
from ninja import Field, Router, Schema, Status
from ninja.pagination import paginate

from backfills.alerts import patterns, recipients
from backfills.alerts import silences as silencing
from backfills.errors import NotAllowed
from backfills.models import Deployment, Silence, Subscription
from backfills.models.audience import Scope, kind_labels
from backfills.rights import Role, rights_of
from dashboard.api.common import Body, Paging, Text, one, reads, writes
from dashboard.roles import user_of
from dashboard.views.alerts import HOURS, SilenceForm, SubscriptionForm
from dashboard.views.requests import one_at_a_time

router = Router(tags=["alerts"])


class ScopeIn(Body):
    """An empty part leaves nothing out."""

    deployment: Text = ""
    dag_pattern: Text = ""
    dag_tag: Text = ""
    dag_owner: Text = ""
    kinds: list[Text] = Field([], max_length=100, description=f"Of {', '.join(kind_labels())}.")

    def as_form_data(self, user: object) -> dict[str, Any]:
        pk = one(Deployment.objects.visible_to(user), name=self.deployment).pk if self.deployment else None
        return self.model_dump() | {"deployment": pk}


class SubscriptionIn(ScopeIn):
    address: Text = Field("", description="Empty: your account's.")
    least_severity: Literal["info", "warning", "critical"] = "warning"


class SilenceIn(ScopeIn):
    reason: Text
    hours: int = Field(ge=1, le=max(HOURS))


class ScopeOut(Schema):
    id: int
    deployment: str
    dag_pattern: str
    dag_tag: str
    dag_owner: str
    kinds: list[str]
    warning: str = Field(description="Why it fits no DAG, or empty.")

    resolve_warning = staticmethod(patterns.scope_mismatch)

    @staticmethod
    def resolve_deployment(scope: Scope) -> str:
        return str(scope.deployment or "")


class SubscriptionOut(ScopeOut):
    address: str = Field(validation_alias="recipient")
    least_severity: str


class SilenceOut(ScopeOut):
    reason: str
    created_by: str
    expires_at: datetime


def _require_valid(form: BaseForm) -> None:
    if not form.is_valid():
        raise ValidationError(form.errors.as_data())


def _own(request: HttpRequest) -> QuerySet[Subscription]:
    if rights_of(request.user).within:
        raise NotAllowed("Subscriptions cover all of a user's DAGs, and this token is held to some.")
    rows = Subscription.objects.select_related("user", "deployment").order_by("pk")
    return rows if rights_of(request.user).role == Role.ADMIN else rows.filter(user=user_of(request))


@router.get("/subscriptions", response=reads(list[SubscriptionOut]), summary="List yours or, for an admin, all")
@paginate(Paging)
def subscriptions(request: HttpRequest) -> QuerySet[Subscription]:
    return _own(request)


@router.post("/subscriptions/add", response=writes(SubscriptionOut, 200), summary="Subscribe an address")
def subscribe(request: HttpRequest, body: SubscriptionIn) -> Subscription:
    """Sending the same again gives the same subscription."""
    own, user = _own(request), user_of(request)
    form = SubscriptionForm(body.as_form_data(user), instance=Subscription(user=user), user=user)
    _require_valid(form)
    with one_at_a_time(request):
        recipients.subscribe(form.instance)
    return own.get(pk=form.instance.pk)


@router.delete("/subscriptions/{int:id}", response=writes(None, 204), summary="Remove a subscription")
def subscription(request: HttpRequest, id: int) -> Status[None]:
    one(_own(request), pk=id).delete()
    return Status(204, None)


@router.get("/silences", response=reads(list[SilenceOut]), summary="List the silences in force")
@paginate(Paging)
def silences(request: HttpRequest) -> QuerySet[Silence]:
    return Silence.objects.in_force(timezone.now()).visible_to(request.user).select_related("deployment").order_by("pk")


@router.post("/silences/add", response=writes(SilenceOut, 200), summary="Silence alerts for some hours")
def add_silence(request: HttpRequest, body: SilenceIn) -> Silence:
    """Sending the same again only makes it last longer."""
    form, now = SilenceForm(body.as_form_data(request.user), user=request.user), timezone.now()
    del form.fields["hours"]  # The page offers only a few.
    _require_valid(form)
    made: Silence = form.instance
    made.created_by, made.expires_at = request.user.get_username(), now + timedelta(hours=body.hours)
    silencing.hold_to_rights(made, request.user)
    with one_at_a_time(request):
        silencing.add(made, now)
    return made


@router.delete("/silences/{int:id}", response=writes(None, 204), summary="End a silence")
def silence(request: HttpRequest, id: int) -> Status[None]:
    now = timezone.now()
    Silence.objects.in_force(now).filter(pk=one(Silence.objects.all(), pk=id).pk).update(expires_at=now)
    return Status(204, None)
