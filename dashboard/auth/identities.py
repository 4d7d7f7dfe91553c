"""Turns what the sign-in provider says of a person into a user, with the role and the teams of their groups."""

import re
from collections.abc import Mapping
from itertools import count
from typing import Any

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.db import transaction

from backfills.errors import NotAllowed
from backfills.models import Team
from dashboard.config.sso import Provider
from dashboard.models import Identity
from dashboard.roles import GROUPS, Role, set_role

LONGEST_NAME = 140


def groups_in(claims: Mapping[str, Any], name: str) -> set[str] | None:
    """None if there is no such claim. Its name may be a path, such as realm_access.roles."""
    value: Any = claims
    for key in [name] if name in claims else name.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return None if value is None else set(map(str, value if isinstance(value, list) else [value]))


def user_for(provider: Provider, claims: Mapping[str, Any]) -> User:
    """The user of these verified claims, with no other rights than their groups give. Raises if that is none."""
    groups = groups_in(claims, provider.groups_claim)
    roles = [role for role in GROUPS if provider.groups_by_role[role.label] & (groups or set())]
    teams = [team for team in Team.objects.all() if set(team.provider_groups) & (groups or set())]
    with transaction.atomic():
        identity = Identity.objects.filter(issuer=provider.issuer, subject=claims["sub"]).first()
        if identity is None and (roles or teams):
            made = User.objects.create_user(_free_name(claims))
            identity = Identity.objects.create(user=made, issuer=provider.issuer, subject=claims["sub"])
        # One who has left every group loses their rights all the same, and so do their tokens.
        if user := identity and identity.user:
            user.email, user.is_superuser = _address(claims), False
            user.save(update_fields=["email", "is_superuser"])
            set_role(user, max(roles, default=Role.SIGNED_IN))
            user.teams.set(teams)
    if groups is None:
        raise NotAllowed(
            f"The provider sent no “{provider.groups_claim}” claim, so your groups are not known. Tell an admin."
        )
    if not (user and (roles or teams)):
        raise NotAllowed("None of your groups has access to backfillwatch. An admin can change that.")
    if not user.is_active:
        raise NotAllowed("Your user has been deactivated here.")
    return user


def _free_name(claims: Mapping[str, Any]) -> str:
    """A name that is taken belongs to someone else, however alike the two may look."""
    wished = next(str(claims[key]) for key in ("preferred_username", "email", "sub") if claims.get(key))
    name = re.sub(r"[^\w.@+-]", "-", wished)[:LONGEST_NAME]
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(each for each in names if not User.objects.filter(username__iexact=each).exists())


def _address(claims: Mapping[str, Any]) -> str:
    address = str(claims.get("email") or "")
    try:
        validate_email(address)
    except ValidationError:
        return ""
    return address if len(address) <= 254 and claims.get("email_verified") not in (False, "false") else ""
