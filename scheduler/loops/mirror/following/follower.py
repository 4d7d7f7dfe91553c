"""One cycle's share of the work on catch-ups and clears."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial

from django.db.models import Q, QuerySet
from django.utils import timezone

from backfills.models import Backfill, Dag, Deployment
from backfills.models.changes import assign
from backfills.progress.status import ACTIVE
from backfills.records import EventKind, Origin
from backfills.storage.bulk import Among
from scheduler.airflow.reading import Reader
from scheduler.leases import Lease
from scheduler.loops.mirror import setbacks
from scheduler.loops.mirror.following import catchups, clears, placing

BUDGET_SECONDS = 1.5
_HAS_CATCHUP_OFF = Q(stored_definition__catchup=False)
Step = tuple[str, Callable[[], object]]
"""A DAG's id, and a piece of work on it."""


class Follower:
    """Make it before the cycle's runs are stored, and run it after."""

    def __init__(self, deployment: Deployment, lease: Lease, reader: Reader, now: datetime, *, is_survey: bool) -> None:
        self.deployment, self.lease, self.reader = deployment, lease, reader
        self.now, self.is_survey = now, is_survey
        # A late run is judged a cycle after it was read, when the log would have shown that it was cleared instead.
        self._late = dict(deployment.dags.filter(late_date__isnull=False).values_list("pk", "late_date"))

    def run(self) -> bool:
        """True if more is due than one cycle has time for."""
        # Catch-ups come before clears, so that their runs are known to be inside an open backfill.
        self._take(self._open_backfills())
        return self._take(self._late_dags()) | self._take(self._logged_clears())

    def sift_late_dags(self, *, has_new_ones: bool, has_definitions: bool) -> bool:
        """Lets go of the late DAGs without `catchup`. True if the next cycle should come at once, to judge new ones.

        `has_definitions` says that those are up to date, which matters since a DAG may just have got `catchup`.
        """
        late = self.deployment.dags.filter(late_date__isnull=False)
        if has_definitions and (has_new_ones or self._late) and not self.deployment.is_api_only:
            with self.lease.transaction():
                late.filter(_HAS_CATCHUP_OFF).update(late_date=None)
        return has_new_ones and self._worth_a_look(late).exists()

    def _worth_a_look(self, late: QuerySet[Dag]) -> QuerySet[Dag]:
        return late if self.deployment.is_api_only else late.exclude(pk__in=late.filter(_HAS_CATCHUP_OFF))

    def _take(self, steps: Iterator[Step]) -> bool:
        """True if time ran out before the last of them."""
        deadline = time.monotonic() + BUDGET_SECONDS
        for dag_id, step in steps:
            if time.monotonic() > deadline:
                return True
            setbacks.survives(self.deployment, setbacks.Part.FOLLOWING, dag_id, step)
        return False

    def _open_backfills(self) -> Iterator[Step]:
        """Those that have gone longest without news come first."""
        rows = self.deployment.backfills.followed().filter(Q(status__in=ACTIVE) | Q(read_due=True))
        for backfill in rows.prefetch_related("dag").order_by("read_at"):
            yield backfill.dag.name, partial(self._follow, backfill)

    def _follow(self, backfill: Backfill) -> None:
        # One that could not be summed up has rested. Unlike a native one, it has nothing to be read again.
        has_rested = backfill.read_due and not (backfill.due_at and backfill.due_at > timezone.now())
        if changed := assign(
            backfill, placing.cap_of(backfill) | ({"read_due": False, "due_at": None} if has_rested else {})
        ):
            with self.lease.transaction():
                backfill.save(update_fields=[*changed, *assign(backfill, {"sum_due": True})])
        if backfill.origin == Origin.CATCHUP and backfill.completed_at is None:
            catchups.CatchUp(backfill, self.now).follow(self.lease, self.reader, is_survey=self.is_survey)

    def _late_dags(self) -> Iterator[Step]:
        if not self._late:
            return
        for dag in self._worth_a_look(self.deployment.dags.filter(Among("id", self._late))).order_by("pk"):
            dag.late_date = self._late[dag.pk]
            dag.ask_for_definition()
            if dag.defined_at or (dag.is_stale and not dag.is_unread):
                yield dag.name, partial(catchups.examine, dag, self.lease, self.reader, self.now)

    def _logged_clears(self) -> Iterator[Step]:
        by_dag = defaultdict(list)
        for event in self.deployment.events.filter(review_due=True, kind=EventKind.CLEARED):
            by_dag[event.dag_id].append(event)
        for dag_id, due in by_dag.items():
            if self.is_survey or any(clears.is_worth_a_look(each, self.now) for each in due):
                yield dag_id, partial(clears.examine, self.deployment, due, self.lease, self.reader, self.now)
