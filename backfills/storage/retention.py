"""What may be deleted. Only what the mirror would not bring back, and nothing that a kept row is judged by."""

from datetime import datetime, timedelta
from typing import Any

from axes.models import AccessAttempt, AccessFailureLog, AccessLog
from django.conf import settings
from django.contrib.sessions.models import Session
from django.db.models import Exists, Min, OuterRef, Q, QuerySet
from django.db.models.fields.json import KT

from backfills.models import (
    Action,
    Alert,
    Backfill,
    BackfillRun,
    DagRun,
    Deployment,
    Finding,
    LogEvent,
    Mail,
    Plan,
    Silence,
)
from backfills.models.alert import ENDED
from backfills.models.mail import MailState
from backfills.progress.status import ACTIVE
from backfills.records import UNFINISHED

# We stay this far behind the mirror's horizon, so that the two never disagree about a row.
MARGIN = timedelta(days=1)
UNLAUNCHED_PLANS = timedelta(days=30)


class Retention:
    def __init__(self, now: datetime) -> None:
        self.now = now
        self.kept_since = now - timedelta(days=settings.BACKFILLWATCH_RETENTION_DAYS)
        self.audited_since = now - timedelta(days=settings.BACKFILLWATCH_AUDIT_DAYS)
        slowest_clock = min(Deployment.objects.aggregate(it=Min("clock_offset"))["it"] or timedelta(), timedelta())
        self.horizon = now + slowest_clock - timedelta(days=settings.BACKFILLWATCH_HISTORY_DAYS) - MARGIN
        # Within the horizon, a mismatch whose finding was deleted would be found, and mailed, again.
        self.settled_before = min(self.kept_since, self.horizon)

    def backfills(self) -> QuerySet[Backfill]:
        """The backfills that may be deleted.

        Each goes with its ordinals, findings and actions. A native one that Airflow still has would come back.
        """
        before = self.settled_before
        is_over = Q(completed_at__lt=before, ended_at__lt=before, due_at=None) & ~Q(status__in=ACTIVE)
        is_over &= Q(is_ordered=True) | Q(followed_as__gt="")
        return Backfill.objects.filter(
            is_over | Q(removed_at__lt=before),
            # A chain goes with its root, and its other backfills only then.
            Q(chain=None) | Q(led_chain__ended_at__lt=before),
            ~Exists(Finding.objects.filter(backfill=OuterRef("pk")).exclude(resolved_at__lt=before)),
            ~Exists(self._audited().filter(backfill=OuterRef("pk"))),
            ~Exists(Alert.objects.filter(backfill=OuterRef("pk"), kind=ENDED, closed_at=None)),
        )

    def others(self) -> list[QuerySet[Any]]:
        """The other rows that may be deleted. In this order: each may let go of rows further down."""
        return [
            self._findings(),
            self._actions(),
            self._plans(),
            self._runs(),
            self._events(),
            Mail.objects.filter(state__in=[MailState.SENT, MailState.KEPT], created_at__lt=self.kept_since),
            Silence.objects.filter(expires_at__lt=self.kept_since),
            Session.objects.filter(expire_date__lt=self.now),
            AccessAttempt.objects.filter(attempt_time__lt=self.audited_since),
            AccessFailureLog.objects.filter(attempt_time__lt=self.audited_since),
            AccessLog.objects.filter(attempt_time__lt=self.audited_since),
        ]

    def _audited(self) -> QuerySet[Action]:
        return Action.objects.exclude(finished_at__lt=self.audited_since)

    def _findings(self) -> QuerySet[Finding]:
        """Those of a kept backfill would be detected again."""
        has_repair = Exists(self._audited().filter(finding=OuterRef("pk")))
        return Finding.objects.filter(~has_repair, backfill=None, resolved_at__lt=self.settled_before)

    def _actions(self) -> QuerySet[Action]:
        """Those of a kept backfill explain it: without a change of cap, it would seem to have broken its cap.

        Those of a removed deployment have no backfill or finding any more, and go by their age alone.
        """
        is_untold = Exists(Alert.objects.filter(launch=OuterRef("pk"), closed_at=None))
        return Action.objects.filter(~is_untold, backfill=None, finding=None, finished_at__lt=self.audited_since)

    def _plans(self) -> QuerySet[Plan]:
        """A launched plan must not outlive its action, or it could be launched again."""
        before = max(self.now - UNLAUNCHED_PLANS, self.audited_since)
        is_launched = Exists(Action.objects.filter(plan=OuterRef("pk")))
        return Plan.objects.filter(~is_launched, created_at__lt=before, due_at=None)

    def _runs(self) -> QuerySet[DagRun]:
        """The opposite of what the mirror finds worth keeping. Each goes with its tries."""
        is_old = Q(airflow_backfill_id=None, tries_due=False) & ~Q(state__in=UNFINISHED)
        for time in ("run_after", "queued_at", "start_date", "end_date"):
            is_old &= ~Q(**{f"{time}__gte": self.horizon})
        findings = Finding.objects.filter(backfill=None, dag=OuterRef("dag")).annotate(run=KT("facts__run_id"))
        return DagRun.objects.filter(
            is_old | Q(removed_at__lt=self.horizon),
            ~Exists(BackfillRun.objects.filter(dag_run=OuterRef("pk"))),
            ~Exists(findings.filter(run=OuterRef("run_id"))),
        )

    def _events(self) -> QuerySet[LogEvent]:
        """One stays with the run that it names, and with any backfill that it may bear on."""
        deployment, dag = OuterRef("deployment"), OuterRef("dag_id")
        runs = DagRun.objects.filter(dag__deployment=deployment, dag__name=dag, run_id=OuterRef("run_id"))
        backfills = Backfill.objects.filter(
            Q(dag__name=dag) | Q(airflow_id=OuterRef("airflow_backfill_id")),
            deployment=deployment,
            created_at__lte=OuterRef("at"),
        )
        has_run = Exists(runs.filter(removed_at=None))
        return LogEvent.objects.filter(~has_run, ~Exists(backfills), at__lt=self.horizon, review_due=False)
