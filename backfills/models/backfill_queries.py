"""The ways in which backfills are chosen from their table."""

from typing import TYPE_CHECKING, Self

from django.apps import apps
from django.db import models

from backfills.models.scoped import ScopedQuerySet
from backfills.progress.outcomes import FAILURES, UNSETTLED
from backfills.progress.status import Status
from backfills.records import Origin
from backfills.rights import Rights, Role

if TYPE_CHECKING:
    from backfills.models.backfill import Backfill  # noqa: F401

ENDED_WITH_TASKS_DUE = models.Q(tasks_due=True, dag_run__isnull=False, end_date__isnull=False)


class BackfillQuerySet(ScopedQuerySet["Backfill"]):
    def scoped(self, rights: Rights, role: Role) -> Self:
        """To control one backfill of a chain is to set the others going, or to hold them back."""
        rows = super().scoped(rights, role)
        return rows if role < Role.OPERATOR else rows.exclude(pk__in=rows.in_chains_beyond(rights, role))

    def in_chains_beyond(self, rights: Rights, role: Role) -> Self:
        """Those whose chain has a DAG on which a role is not held."""
        others = self.model.objects.filter(chain=models.OuterRef("chain")).exclude(dag__in=rights.dags(role))
        return self.filter(models.Exists(others))

    def of_origin(self, origin: Origin) -> Self:
        is_followed = origin in (Origin.CATCHUP, Origin.CLEAR)
        return self.filter(is_ordered=origin == Origin.ORDERED, followed_as=str(origin) if is_followed else "")

    def requested(self) -> Self:
        """The native and the ordered ones, which someone asked for as backfills."""
        return self.filter(followed_as="")

    def followed(self) -> Self:
        """The catch-ups and the clears."""
        return self.filter(followed_as__gt="")

    def in_airflow(self) -> Self:
        return self.of_origin(Origin.NATIVE).filter(removed_at=None)

    def mirrored(self) -> Self:
        """Those whose runs the mirror sums up."""
        return self.filter(is_ordered=False, removed_at=None)

    def without_echoes(self) -> Self:
        """Leaves out those that had closed, and are at work again, or have failed, only in runs that a clear shows."""
        runs = apps.get_model("backfills", "BackfillRun").objects.filter(outcome__in=[*UNSETTLED, *FAILURES])
        in_a_clear = models.Exists(runs.filter(dag_run=models.OuterRef("dag_run"), backfill__followed_as=Origin.CLEAR))
        is_echo = models.Q()
        for statuses, outcomes in (
            ([Status.QUEUED, Status.RUNNING, Status.PAUSED], UNSETTLED),
            ([Status.FAILED], FAILURES),
        ):
            own = runs.filter(backfill=models.OuterRef("pk"), outcome__in=outcomes)
            is_echo |= models.Q(status__in=statuses) & models.Exists(own) & ~models.Exists(own.filter(~in_a_clear))
        return self.exclude(models.Q(followed_as="", completed_at__isnull=False) & is_echo)

    def holding_runs(self) -> Self:
        return self.in_airflow().filter(models.Q(is_paused=True) | models.Q(max_active_runs__lt=1))

    def with_failures_left(self) -> Self:
        """Those that ended with failed runs, which nobody has run again or dismissed."""
        has_failed = models.Q(counts__has_any_keys=[outcome.value for outcome in FAILURES], status=Status.FAILED)
        return self.filter(has_failed, models.Q(dismissed_at=None) | models.Q(dismissed_at__lt=models.F("ended_at")))

    def for_a_list(self) -> Self:
        """With what `are_tasks_read` would otherwise ask of each."""
        runs = apps.get_model("backfills", "BackfillRun").objects
        return self.annotate(
            has_tasks_due=models.Exists(runs.filter(ENDED_WITH_TASKS_DUE, backfill=models.OuterRef("pk")))
        )

    def ask_for_read(self) -> None:
        """Have the mirror read every ordinal of these again.

        A read that is under way starts again, since its first pages may be out of date.
        """
        self.update(read_due=True, read_upto=0)
