"""Stores silences."""

from datetime import datetime

from django.db import transaction

from backfills.errors import PlainError
from backfills.models import Silence
from backfills.rights import Role, rights_of


@transaction.atomic
def add(silence: Silence, now: datetime) -> bool:
    """Store a silence. False if its author has the same in force, which then lasts until the later of the two ends."""
    same = {name: getattr(silence, name) for name in ("created_by", "reason", *Silence.CHOICES)}
    alike = Silence.objects.in_force(now).filter(**same).order_by("-expires_at")
    if stored := next((each for each in alike if each.dag_pks == silence.dag_pks), None):
        silence.pk, silence.created_at = stored.pk, stored.created_at
        silence.expires_at = max(silence.expires_at, stored.expires_at)
    silence.save()
    return stored is None


def hold_to_rights(silence: Silence, user: object) -> None:
    """Keeps a new silence to the DAGs that its author may operate now, unless that is all there are."""
    if not (rights := rights_of(user)).holds_everywhere(Role.OPERATOR):
        covered = sorted(
            dag.pk for dag in rights.dags(Role.OPERATOR).defer("stored_definition") if silence.covers_dag(dag)
        )
        if not covered:
            raise PlainError("It would silence no DAG that you may operate.")
        silence.dag_pks = covered
