"""Gives users their roles, and signs them in with them. `backfills.rights` says what a role holds for."""

from typing import Any

from django.conf import settings
from django.contrib.auth.backends import ModelBackend
from django.contrib.auth.models import AnonymousUser, Group, User
from django.http import HttpRequest

from backfills.rights import GROUPS as GROUPS
from backfills.rights import Role as Role
from backfills.rights import granted_role as granted_role
from backfills.rights import rights_of
from backfills.rights import users as users


def user_of(request: HttpRequest) -> User:
    """The signed-in user. On a route that needs a login."""
    assert isinstance(request.user, User)
    return request.user


def role_of(user: object) -> Role:
    """The highest role that the user has, over everything or through a team."""
    return rights_of(user).role


def set_role(user: User, role: Role) -> None:
    user.groups.remove(*Group.objects.filter(name__in=[each.label for each in GROUPS]))
    if role in GROUPS:
        user.groups.add(Group.objects.get_or_create(name=role.label)[0])


class RoleBackend(ModelBackend):
    """Signs users in by password, with their role.

    Django's own permissions, which only the admin site asks for, follow from the role.
    """

    def authenticate(self, request: HttpRequest | None, *args: Any, **credentials: Any) -> User | None:
        return super().authenticate(request, *args, **credentials) if settings.BACKFILLWATCH_LOCAL_SIGN_IN else None

    def get_user(self, user_id: Any) -> User | None:
        return users().filter(pk=user_id, is_active=True).first()

    def has_perm(self, user_obj: User | AnonymousUser, perm: str, obj: Any = None) -> bool:
        return role_of(user_obj) == Role.ADMIN

    def has_module_perms(self, user_obj: User | AnonymousUser, app_label: str) -> bool:
        return role_of(user_obj) == Role.ADMIN
