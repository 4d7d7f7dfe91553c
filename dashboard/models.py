"""What the dashboard keeps for itself. What is true of Airflow is in `backfills`."""

import hashlib
import secrets
from dataclasses import replace
from datetime import timedelta
from typing import Any, Self

from django.contrib.auth.models import User
from django.db import models
from django.utils import timezone

from backfills.models import Plan
from backfills.rights import Area, Rights, Role, act_with, rights_of, users

# A script that polls must not turn each read into a write.
USE_NOTED_EVERY = timedelta(minutes=1)


def _digest(secret: str) -> str:
    """A fast hash is enough: the secret is 256 random bits, not a password."""
    return hashlib.sha256(secret.encode()).hexdigest()


class ApiToken(models.Model):
    """A bearer token of the JSON API. Acts as its user, with no more rights than that user has at the call."""

    user = models.ForeignKey(User, models.CASCADE, related_name="api_tokens")
    name = models.CharField(max_length=100)
    prefix = models.CharField("starts with", max_length=10, editable=False)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    created_at = models.DateTimeField(default=timezone.now)
    last_used_at = models.DateTimeField(null=True)
    revoked_at = models.DateTimeField(null=True)
    expires_at = models.DateTimeField(null=True)
    role = models.CharField(max_length=10, blank=True, default="", help_text="The highest that it acts with.")
    deployment = models.CharField(max_length=60, blank=True, default="", help_text="The only one that it reaches.")
    dag_pattern = models.CharField("DAG pattern", max_length=250, blank=True, default="")

    class Meta:
        verbose_name = "API token"

    def __str__(self) -> str:
        return self.name

    @classmethod
    def issue(cls, user: User, name: str, **limits: Any) -> tuple[Self, str]:
        """The token, and its secret, which is not stored. `limits` are its fields that narrow it."""
        secret = f"bfw_{secrets.token_urlsafe(32)}"
        return cls.objects.create(user=user, name=name, prefix=secret[:10], digest=_digest(secret), **limits), secret

    @classmethod
    def having(cls, secret: str) -> Self | None:
        """The token with this secret, which may have expired."""
        return cls.objects.filter(digest=_digest(secret), revoked_at=None, user__is_active=True).first()

    @classmethod
    def owner_of(cls, secret: str) -> User | None:
        """The user of a valid token, with that token's rights."""
        token, now = cls.having(secret), timezone.now()
        if token is None or token.has_expired:
            return None
        if token.last_used_at is None or now - token.last_used_at > USE_NOTED_EVERY:
            cls.objects.filter(pk=token.pk).update(last_used_at=now)
        user = users().filter(pk=token.user_id).first()
        return user and act_with(user, token.narrow(rights_of(user)))

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= timezone.now()

    def narrow(self, rights: Rights) -> Rights:
        area = Area(
            deployments=(self.deployment,) * bool(self.deployment),
            patterns=(self.dag_pattern,) * bool(self.dag_pattern),
        )
        return replace(rights, ceiling=Role[self.role.upper() or "ADMIN"], within=area if any(area) else None)

    @property
    def limits_text(self) -> str:
        return " · ".join(filter(None, (self.role, self.dag_pattern, self.deployment)))


class Identity(models.Model):
    """Who a user is to the sign-in provider. It is never a name or an address, which others can come to have."""

    user = models.OneToOneField(User, models.CASCADE, related_name="identity")
    issuer = models.CharField(max_length=500)
    subject = models.CharField(max_length=255)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["issuer", "subject"], name="one_user_per_identity")]

    def __str__(self) -> str:
        return self.subject


class LaunchKey(models.Model):
    """An idempotency key, and the plan that it first launched."""

    user = models.ForeignKey(User, models.CASCADE, null=True, related_name="+", help_text="Empty: the server's shell.")
    key = models.CharField(max_length=200)
    plan = models.ForeignKey(Plan, models.CASCADE, related_name="+")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["user", "key"], name="one_launch_per_key")]

    def __str__(self) -> str:
        return self.key


class Pulse(models.Model):
    """When a tick last ended, or a task last crashed on one row, and since when it has kept crashing."""

    task = models.CharField(max_length=100, primary_key=True)
    at = models.DateTimeField()
    failing_since = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return self.task
