"""Stores silences."""

from datetime import datetime

from django.db import transaction

from backfills.models import Silence


@transaction.atomic
def add(silence: Silence, now: datetime) -> bool:
    """Store a silence. False if its author has the same in force, which then lasts until the later of the two ends."""
    same = {name: getattr(silence, name) for name in ("created_by", "reason", "deployment", "dag_pattern", "kinds")}
    if stored := Silence.objects.in_force(now).filter(**same).order_by("expires_at").last():
        silence.pk, silence.created_at = stored.pk, stored.created_at
        silence.expires_at = max(silence.expires_at, stored.expires_at)
    silence.save()
    return stored is None
