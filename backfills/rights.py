"""What a person may do, and to which DAGs. Every model's `visible_to` and `operable_by` rest on this."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, NamedTuple

from django.apps import apps
from django.contrib.auth.models import User
from django.db.models import Case, Exists, Max, OuterRef, Q, QuerySet, When

if TYPE_CHECKING:
    from backfills.models import Dag

NOTHING, EVERYTHING = Q(pk__in=[]), Q(pk__isnull=False)
# Where a user object keeps its rights.
_KEPT = "_rights"


class Role(IntEnum):
    """Each includes those below it."""

    ANYONE = 0
    SIGNED_IN = 1
    VIEWER = 2
    OPERATOR = 3
    ADMIN = 4

    @property
    def label(self) -> str:
        return self.name.lower() if self in GROUPS else "none"


GROUPS = (Role.VIEWER, Role.OPERATOR, Role.ADMIN)
"""The roles that are held over everything by being in the Django group of that name."""


class Area(NamedTuple):
    """The DAGs of some deployments that match any one pattern, tag or owner. An empty part leaves nothing out."""

    deployments: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    owners: tuple[str, ...] = ()

    def of_deployments(self) -> Q:
        return Q(name__in=self.deployments) if self.deployments else EVERYTHING

    def of_dags(self) -> Q:
        # Regular expressions, since SQLite's LIKE ignores letter case.
        globs = (re.escape(each).replace(r"\*", ".*").replace(r"\?", ".") for each in self.patterns)
        choices = [Q(name__regex=f"^{glob}$") for glob in globs]
        for name in ("tags", "owners"):
            choices += [Q((f"{name}__regex", f"(^|\n){re.escape(each)}(\n|$)")) for each in getattr(self, name)]
        in_deployments = Q(deployment__name__in=self.deployments) if self.deployments else EVERYTHING
        return in_deployments & reduce(or_, choices) if choices else in_deployments


class Grant(NamedTuple):
    """What one team gives its members."""

    team: str
    role: Role
    area: Area


@dataclass(frozen=True)
class Rights:
    everywhere: Role
    grants: Sequence[Grant] = ()
    ceiling: Role = Role.ADMIN
    """A token may be held to a lower role than its user has."""
    within: Area | None = None
    """It may be held to fewer DAGs too."""
    known: dict[object, frozenset[int]] = field(default_factory=dict, compare=False, repr=False)
    """The ids of DAGs that have been looked up. People who are judged together may share it."""

    @property
    def role(self) -> Role:
        """The highest that is held on any DAG."""
        ceiling = min(self.ceiling, Role.OPERATOR) if self.within else self.ceiling
        return min(max([self.everywhere, *(each.role for each in self.grants)]), ceiling)

    def holds_everywhere(self, role: Role) -> bool:
        return min(self.everywhere, self.ceiling) >= role and self.within is None

    def _areas(self, role: Role) -> tuple[Area, ...]:
        if role > self.ceiling:
            return ()
        return (Area(),) if self.everywhere >= role else tuple(each.area for each in self.grants if each.role >= role)

    def deployments(self, role: Role) -> Q:
        """A filter for the deployments in which a role may be held."""
        allowed = reduce(or_, (each.of_deployments() for each in self._areas(role)), NOTHING)
        return allowed & (self.within or Area()).of_deployments()

    def dags(self, role: Role) -> "QuerySet[Dag]":
        """Those on which a role is held."""
        return dags_in(self._areas(role)).filter((self.within or Area()).of_dags())

    def holds(self, role: Role, dag_pk: int | None) -> bool:
        return self.holds_everywhere(role) or dag_pk in self.dag_pks(role)

    def dag_pks(self, role: Role) -> frozenset[int]:
        if (key := (self._areas(role), self.within)) not in self.known:
            self.known[key] = frozenset(self.dags(role).values_list("pk", flat=True))
        return self.known[key]


def dags_in(areas: Sequence[Area]) -> "QuerySet[Dag]":
    dags: QuerySet[Dag] = apps.get_model("backfills", "Dag").objects.all()
    return dags.filter(reduce(or_, (each.of_dags() for each in areas), NOTHING))


def users() -> QuerySet[User]:
    """Users whose role comes in the same query, so that a poll costs no more for it."""
    rank = Case(*(When(groups__name=role.label, then=role.value) for role in GROUPS))
    teams = apps.get_model("backfills", "Team").members.through.objects.filter(user=OuterRef("pk"))
    return User.objects.annotate(group_rank=Max(rank), has_teams=Exists(teams))


def granted_role(user: User) -> Role:
    """The role that the user has over everything, while active."""
    if user.is_superuser:
        return Role.ADMIN
    ranked = user if hasattr(user, "group_rank") else users().get(pk=user.pk)
    return Role(getattr(ranked, "group_rank", None) or Role.SIGNED_IN)


def rights_of(user: object, known: dict[object, frozenset[int]] | None = None) -> Rights:
    """A user who came from `users()` keeps them, as it does its role."""
    if not isinstance(user, User) or not user.is_active:
        return Rights(Role.ANYONE)
    if isinstance(kept := getattr(user, _KEPT, None), Rights):
        return kept
    grants = [team.grant for team in user.teams.all()] if getattr(user, "has_teams", True) else []
    rights = Rights(granted_role(user), grants, known={} if known is None else known)
    if hasattr(user, "group_rank"):
        act_with(user, rights)
    return rights


def act_with(user: User, rights: Rights) -> User:
    """Has this user object act with these rights, as a token does that is narrower than its user."""
    setattr(user, _KEPT, rights)
    return user
