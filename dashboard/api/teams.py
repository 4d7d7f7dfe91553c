"""Teams, for an admin who sets them up as code."""

from typing import Annotated, Literal

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest
from ninja import Field, Router, Schema, Status
from ninja.pagination import paginate

from backfills.models import Team
from backfills.rights import dags_in
from dashboard.api.common import Body, Paging, Text, one, reads, writes

router = Router(tags=["teams"])
Names = Annotated[list[Annotated[Text, Field(min_length=1)]], Field(max_length=200)]


class TeamIn(Body):
    role: Literal["viewer", "operator"]
    deployments: Names = Field([], description="Empty: every deployment.")
    dag_patterns: Names = Field([], description="Any one pattern, tag or owner is enough. With none, it has every DAG.")
    dag_tags: Names = []
    dag_owners: Names = []
    provider_groups: Names = Field([], description="Their people join it at each single sign-on.")
    members: Names | None = Field(None, description="User names. Left out: as they are.")


class TeamOut(Schema):
    name: str
    role: str
    deployments: list[str]
    dag_patterns: list[str]
    dag_tags: list[str]
    dag_owners: list[str]
    provider_groups: list[str]
    members: list[str]
    dags: int = Field(description="How many it has now.")

    @staticmethod
    def resolve_members(team: Team) -> list[str]:
        return sorted(team.members.values_list("username", flat=True))

    @staticmethod
    def resolve_dags(team: Team) -> int:
        return dags_in([team.grant.area]).count()


@router.get("/teams", response=reads(list[TeamOut]), summary="List teams")
@paginate(Paging)
def teams(request: HttpRequest) -> QuerySet[Team]:
    return Team.objects.all()


@router.put("/teams/{name}", response=writes(TeamOut, 200), url_name="team", summary="Add a team, or replace it")
def set_team(request: HttpRequest, name: Text, body: TeamIn) -> Team:
    with transaction.atomic():
        pk = Team.objects.filter(name=name).values_list("pk", flat=True).first()
        team = Team(pk=pk, name=name, **body.model_dump(exclude={"members"}))
        team.full_clean(validate_unique=False)
        team.save()
        if body.members is not None:
            team.members.set([one(User.objects.all(), username=each) for each in body.members])
    return team


@router.delete("/teams/{name}", response=writes(None, 204), url_name="team", summary="Remove a team")
def remove_team(request: HttpRequest, name: Text) -> Status[None]:
    one(Team.objects.all(), name=name).delete()
    return Status(204, None)
