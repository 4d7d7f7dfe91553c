"""The three roles. Each is a Django group, and includes those below it."""

from enum import IntEnum
from typing import Any

from django.contrib.auth.backends import ModelBackend
from django.contrib.auth.models import AnonymousUser, Group, User
from django.db.models import Case, Max, QuerySet, When
from django.http import HttpRequest


class Role(IntEnum):
    ANYONE = 0
    SIGNED_IN = 1
    VIEWER = 2
    OPERATOR = 3
    ADMIN = 4

    @property
    def label(self) -> str:
        return self.name.lower() if self in GROUPS else "none"


GROUPS = (Role.VIEWER, Role.OPERATOR, Role.ADMIN)


def users() -> QuerySet[User]:
    """Users whose role comes in the same query, so that a poll costs no more for it."""
    rank = Case(*(When(groups__name=role.label, then=role.value) for role in GROUPS))
    return User.objects.annotate(group_rank=Max(rank))


def user_of(request: HttpRequest) -> User:
    """The signed-in user. On a route that needs a login."""
    assert isinstance(request.user, User)
    return request.user


def role_of(user: object) -> Role:
    if not isinstance(user, User) or not user.is_active:
        return Role.ANYONE
    return granted_role(user)


def granted_role(user: User) -> Role:
    """The role that the user has while active."""
    if user.is_superuser:
        return Role.ADMIN
    ranked = user if hasattr(user, "group_rank") else users().get(pk=user.pk)
    return Role(getattr(ranked, "group_rank", None) or Role.SIGNED_IN)


def set_role(user: User, role: Role) -> None:
    user.groups.remove(*Group.objects.filter(name__in=[each.label for each in GROUPS]))
    if role in GROUPS:
        user.groups.add(Group.objects.get_or_create(name=role.label)[0])


class RoleBackend(ModelBackend):
    """Signs users in by password, with their role.

    Django's own permissions, which only the admin site asks for, follow from the role.
    """

    def get_user(self, user_id: Any) -> User | None:
        return users().filter(pk=user_id, is_active=True).first()

    def has_perm(self, user_obj: User | AnonymousUser, perm: str, obj: Any = None) -> bool:
        return role_of(user_obj) == Role.ADMIN

    def has_module_perms(self, user_obj: User | AnonymousUser, app_label: str) -> bool:
        return role_of(user_obj) == Role.ADMIN
