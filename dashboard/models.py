"""What the dashboard keeps for itself. What is true of Airflow is in `backfills`."""

import hashlib
import secrets
from datetime import timedelta
from typing import Self

from django.contrib.auth.models import User
from django.db import models
from django.utils import timezone

from backfills.models import Plan
from dashboard import roles

# A script that polls must not turn each read into a write.
USE_NOTED_EVERY = timedelta(minutes=1)


def _digest(secret: str) -> str:
    """A fast hash is enough: the secret is 256 random bits, not a password."""
    return hashlib.sha256(secret.encode()).hexdigest()


class ApiToken(models.Model):
    """A bearer token of the JSON API. Acts as its user, with the role that the user has at the time of the call."""

    user = models.ForeignKey(User, models.CASCADE, related_name="api_tokens")
    name = models.CharField(max_length=100)
    prefix = models.CharField("starts with", max_length=10, editable=False)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    created_at = models.DateTimeField(default=timezone.now)
    last_used_at = models.DateTimeField(null=True)
    revoked_at = models.DateTimeField(null=True)

    class Meta:
        verbose_name = "API token"

    def __str__(self) -> str:
        return self.name

    @classmethod
    def issue(cls, user: User, name: str) -> tuple[Self, str]:
        """The token, and its secret, which is not stored."""
        secret = f"bfw_{secrets.token_urlsafe(32)}"
        return cls.objects.create(user=user, name=name, prefix=secret[:10], digest=_digest(secret)), secret

    @classmethod
    def owner_of(cls, secret: str) -> User | None:
        token = cls.objects.filter(digest=_digest(secret), revoked_at=None, user__is_active=True).first()
        if token is None:
            return None
        now = timezone.now()
        if token.last_used_at is None or now - token.last_used_at > USE_NOTED_EVERY:
            cls.objects.filter(pk=token.pk).update(last_used_at=now)
        return roles.users().filter(pk=token.user_id).first()


class LaunchKey(models.Model):
    """An idempotency key, and the plan that it first launched."""

    user = models.ForeignKey(User, models.CASCADE, related_name="+")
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
