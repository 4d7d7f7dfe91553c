"""One round of the notify loop: compares a deployment's alerts with who has been told, and writes the mail."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from functools import partial

from django.conf import settings
from django.db.models import F, Prefetch, Q

from backfills.alerts import messages, outbox, raising
from backfills.alerts.messages import Message
from backfills.alerts.recipients import Recipient, recipients
from backfills.detectors.fault import PAST_EVENTS, Severity
from backfills.hiding import screened_for
from backfills.models import Alert, Dag, Mail, Notifier, Silence, Subscription, Telling, Webhook
from backfills.models.alert import ENDED, TRIED, UNREADABLE
from backfills.models.mail import Purpose
from backfills.pacing import trials
from backfills.progress import failures, storms
from backfills.progress.status import Status
from backfills.records import EventKind
from backfills.storage import bulk
from backfills.storage.batches import batched
from backfills.storage.bulk import Among

# A fault that strikes run after run is mailed at most this often, unless it gets worse.
REPEAT_REST = timedelta(hours=1)
# One backfill that can never be read must not hold every alert for good.
LONGEST_FIRST_READ = timedelta(minutes=15)
# A deployment that comes and goes has one outage, not many.
READABLE_FOR = timedelta(minutes=10)
# More mails than this, to one recipient at once, become a digest.
MOST_AT_ONCE = 3
# Findings that join a storm which has been told of are gathered for this long,
# unless they are worse, or this many times as many.
STORM_REST, STORM_GROWTH = timedelta(minutes=10), 10
# With more open findings than this, a round goes through them only when there is cause, or once in a while.
MANY_FINDINGS, COMPARE_AT_LEAST_EVERY = 200, timedelta(minutes=5)
# An ending is mailed after this long even if its tasks have not been read, and says so.
LONGEST_WAIT_FOR_TASKS = timedelta(minutes=2)
# An alert is stamped before its transaction commits.
LONGEST_COMMIT = timedelta(seconds=10)


class Dispatcher:
    """Compares one deployment's alerts with who has been told, and writes the mail.

    The caller holds the notifier's lease, and a transaction.
    """

    def __init__(self, notifier: Notifier, now: datetime) -> None:
        self.notifier, self.deployment, self.now = notifier, notifier.deployment, now
        self.grace = timedelta(seconds=settings.BACKFILLWATCH_ALERT_GRACE)
        self.silences = list(Silence.objects.in_force(now))

    def run(self) -> bool:
        """Put all mail that is due in the outbox. False if no alert may call for a mail."""
        raising.note_health(self.deployment, self.now)
        raising.note_stopped_launches(self.deployment, self.now)
        alerts = self._alerts()
        if not alerts:
            return False
        endings = [alert for alert in alerts if alert.kind == ENDED and self._is_ripe(alert.raised_at)]
        audible = [alert for alert in alerts if alert.kind != ENDED and not self._is_silenced(alert)]
        over = [alert for alert in audible if self._over_at(alert)]
        told: dict[str, dict[int, Telling]] = {}
        tellings = Telling.objects.filter(Among("alert", [alert.pk for alert in audible]))
        for telling in tellings.prefetch_related(Prefetch("mail", Mail.objects.defer("content", "alert_ids"))):
            told.setdefault(telling.recipient, {})[telling.alert_id] = telling

        everyone = recipients(alerts)
        for recipient in everyone:
            theirs = told.get(recipient.key, {})
            firing = [alert for alert in audible if _is_firing(alert) and recipient.wants(alert)]
            self._open(recipient, firing, theirs)
            self._remind(recipient, firing, theirs)
            self._recover(recipient, over, theirs)
        Telling.objects.filter(alert__in=over).exclude(recipient__in=[each.key for each in everyone]).delete()
        for alert in endings:
            self._sum_up(alert, everyone)
        return True

    def _alerts(self) -> list[Alert]:
        """Those that may call for a mail. What rests on the mirror is held while that is stale or partial."""
        alerts = self.deployment.alerts.select_related("finding").defer("finding__evidence", "finding__facts")
        dags = Prefetch("dag", Dag.objects.defer("stored_definition"))
        alerts = alerts.prefetch_related(dags, "backfill", "launch").order_by("pk")
        was_told = Q(pk__in=Telling.objects.values("alert"))
        wanted = Q(kind=UNREADABLE) & (Q(closed_at=None) | was_told)
        wanted |= Q(kind=ENDED, closed_at=None, launch__isnull=False)
        if not self.deployment.error and self._has_caught_up():
            wanted |= Q(kind=ENDED, closed_at=None)
            if not self._has_cause_to_compare():
                return list(alerts.filter(wanted, kind__in=[ENDED, UNREADABLE]))
            Notifier.objects.filter(pk=self.notifier.pk).update(compared_at=self.now)
            wanted |= Q(finding__isnull=False, finding__resolved_at=None, finding__acknowledged_at=None)
            # One that acknowledging resolved is still true.
            has_ended = Q(finding__acknowledged_at=None) | ~Q(finding__resolved_at=F("finding__acknowledged_at"))
            wanted |= Q(finding__resolved_at__isnull=False) & has_ended & was_told & ~Q(kind__in=PAST_EVENTS)
        return list(alerts.filter(wanted))

    def _has_cause_to_compare(self) -> bool:
        """Whether this round goes through the findings: they are few, or something has ripened, or it is time."""
        deployment, last = self.deployment, self.notifier.compared_at
        if last is None or not timedelta() <= self.now - last < COMPARE_AT_LEAST_EVERY:
            return True
        ripened = (last - max(self.grace, LONGEST_COMMIT), self.now - self.grace)
        causes = (
            deployment.alerts.filter(finding__isnull=False, raised_at__range=ripened),
            deployment.findings.filter(resolved_at__range=[each + deployment.clock_offset for each in ripened]),
            Subscription.objects.filter(created_at__gt=last),
            Webhook.objects.filter(created_at__gt=last),
            Silence.objects.filter(expires_at__range=(last, self.now)),
            Mail.objects.filter(created_at__range=(last - STORM_REST, self.now - STORM_REST)),
        )
        return not deployment.findings.needing_attention()[MANY_FINDINGS:].exists() or any(
            each.exists() for each in causes
        )

    def _has_caught_up(self) -> bool:
        deployment, notifier = self.deployment, self.notifier
        if notifier.caught_up_at is None and deployment.mirrored_at:
            is_reading = (
                deployment.backfills.filter(status=Status.READING, read_error="").exists()
                or deployment.events.filter(review_due=True, kind=EventKind.MISMATCH).exists()
            )
            first = deployment.alerts.exclude(kind=UNREADABLE).order_by("pk").first()
            if not is_reading or (first and self.now - first.raised_at > LONGEST_FIRST_READ):
                newest = deployment.alerts.order_by("raised_at").last()
                notifier.caught_up_at = newest.raised_at if newest else notifier.connected_at
                notifier.save(update_fields=["caught_up_at"])
        return notifier.caught_up_at is not None

    def _open(self, recipient: Recipient, firing: list[Alert], theirs: dict[int, Telling]) -> None:
        untold = [alert for alert in firing if _is_untold(alert, theirs.get(alert.pk))]
        backlog: list[Alert] = []
        fresh: dict[int, Alert] = {}
        for alert in self._rested(recipient, untold):
            if self._is_backlog(alert, recipient):
                backlog.append(alert)
            else:
                fresh[alert.pk] = alert
        groups = [backlog]
        for storm in _storms(firing) if fresh else ():
            joining = [fresh.pop(alert.pk) for alert in storm if alert.pk in fresh]
            if joining and not self._is_gathering(joining, [theirs[each.pk] for each in storm if each.pk in theirs]):
                groups.append(joining)
        groups += _by_place(fresh.values())
        for group in _few([group for group in groups if any(self._is_ripe(alert.raised_at) for alert in group)]):
            self._tell(recipient, messages.opened, group, theirs)

    def _is_gathering(self, joining: list[Alert], tellings: list[Telling]) -> bool:
        """Whether what has joined a storm waits, because the recipient has just heard of that storm."""
        told = [each for each in tellings if each.round != Telling.UNTOLD]
        if len(told) < storms.FEWEST or len(joining) >= STORM_GROWTH * len(told):
            return False
        recent = {each.severity for each in told if self.now - each.told_at < STORM_REST}
        worst_told = max((Severity(level).rank for level in recent), default=-1)
        return all(level.rank <= worst_told for level in {alert.severity for alert in joining})

    def _is_backlog(self, alert: Alert, recipient: Recipient) -> bool:
        """It was there when the deployment was connected, or the recipient subscribed. Those share one digest."""
        caught_up_at = self.notifier.caught_up_at
        if alert.finding is None or caught_up_at is None:
            return False
        return alert.raised_at <= caught_up_at or recipient.came_after(alert)

    def _rested(self, recipient: Recipient, untold: list[Alert]) -> list[Alert]:
        if not any(alert.kind in PAST_EVENTS for alert in untold):
            return untold
        recent = Telling.objects.filter(
            recipient=recipient.key, told_at__gt=self.now - REPEAT_REST, alert__kind__in=PAST_EVENTS
        ).exclude(round=Telling.UNTOLD)
        resting = {
            ((dag, backfill), kind, level)
            for dag, backfill, kind, severity in recent.values_list(
                "alert__dag", "alert__backfill", "alert__kind", "severity"
            ).distinct()
            for level in Severity
            if level.rank <= Severity(severity).rank
        }
        return [alert for alert in untold if (alert.place, alert.kind, alert.severity) not in resting]

    def _remind(self, recipient: Recipient, firing: list[Alert], theirs: dict[int, Telling]) -> None:
        """Reminders do not pile up behind a mail that is still waiting."""
        before = self.now - timedelta(seconds=settings.BACKFILLWATCH_ALERT_REMINDER)
        due = [
            alert
            for alert in firing
            if alert.finding and alert.severity == Severity.CRITICAL and (telling := theirs.get(alert.pk))
            if not (_is_untold(alert, telling) or telling.is_on_its_way) and telling.last_at <= before
        ]
        if due:
            self._tell(recipient, messages.reminder, due, theirs)

    def _recover(self, recipient: Recipient, over: list[Alert], theirs: dict[int, Telling]) -> None:
        """It waits for the opening mail, which may yet fail."""
        settled = [alert for alert in over if alert.pk in theirs and not theirs[alert.pk].is_on_its_way]
        ripe = [alert for group in _by_place(settled) if any(map(self._stays_over, group)) for alert in group]
        for group in _few(_by_place(alert for alert in ripe if theirs[alert.pk].was_heard)):
            self._queue(messages.recovered(group), recipient, group, Purpose.RECOVERY)
        for batch in batched(theirs[alert.pk].pk for alert in ripe):
            Telling.objects.filter(pk__in=batch).delete()

    def _stays_over(self, alert: Alert) -> bool:
        over_at, wait = self._over_at(alert), self.grace if alert.finding else max(self.grace, READABLE_FOR)
        return over_at is not None and self.now - over_at >= wait

    def _sum_up(self, alert: Alert, everyone: list[Recipient]) -> None:
        if alert.launch and raising.stop_of(alert.launch) == alert.detail:
            write = partial(messages.launch_stopped, alert.launch)
        elif alert.backfill and alert.detail == TRIED and trials.awaits_consent(alert.backfill):
            if failures.is_being_read(alert.backfill) and self.now - alert.raised_at < LONGEST_WAIT_FOR_TASKS:
                return
            write = partial(messages.tried, alert, alert.backfill)
        elif alert.backfill and (alert.backfill.chain or alert.backfill).status == alert.detail:
            chain = alert.backfill.chain
            are_being_read = [failures.is_being_read(each) for each in (chain.members if chain else [alert.backfill])]
            if any(are_being_read) and self.now - alert.raised_at < LONGEST_WAIT_FOR_TASKS:
                return
            write = (
                partial(messages.chain_ended, alert, chain) if chain else partial(messages.ended, alert, alert.backfill)
            )
        else:
            alert.delete()  # It moved on within the grace time, and its real end raises another.
            return
        is_silenced, whole = self._is_silenced(alert), write()
        is_echo = alert.backfill and not alert.launch and raising.ends_with_a_clear(alert.backfill)
        for recipient in everyone:
            if is_echo and not is_silenced and recipient.subscribes_to(alert):
                continue  # The clear's mail tells them. A launcher with no subscription gets only this one.
            is_subscribed = recipient.wants(alert) and not recipient.came_after(alert)
            if recipient.awaits(alert) or (is_subscribed and not is_silenced):
                with screened_for(recipient.readers) as screen:
                    message = write() if screen else whole
                self._queue(message, recipient, [alert])
        alert.closed_at = self.now
        alert.save(update_fields=["closed_at"])

    def _tell(
        self,
        recipient: Recipient,
        write: Callable[[Sequence[Alert]], Message],
        alerts: list[Alert],
        theirs: dict[int, Telling],
    ) -> None:
        mail = self._queue(write(alerts), recipient, alerts)
        tellings = [theirs.setdefault(alert.pk, Telling(alert=alert, recipient=recipient.key)) for alert in alerts]
        for alert, telling in zip(alerts, tellings, strict=True):
            telling.round, telling.severity = alert.round, alert.severity.value
            telling.told_at, telling.mail = self.now, mail
        # Not `was_heard`, which the send loop writes.
        bulk.save([each for each in tellings if each.pk], ["round", "severity", "told_at", "mail"])
        Telling.objects.bulk_create(each for each in tellings if not each.pk)

    def _queue(
        self, message: Message, recipient: Recipient, alerts: list[Alert], purpose: Purpose = Purpose.ALERT
    ) -> Mail:
        is_awaited = any(map(recipient.awaits, alerts))
        return outbox.queue(
            message, recipient, self.now, needs_subscription=not is_awaited, purpose=purpose, alerts=alerts
        )

    def _over_at(self, alert: Alert) -> datetime | None:
        if alert.finding is None:
            return alert.closed_at
        return alert.finding.resolved_at and alert.finding.resolved_at - self.deployment.clock_offset

    def _is_ripe(self, since: datetime) -> bool:
        return self.now - since >= self.grace

    def _is_silenced(self, alert: Alert) -> bool:
        return any(silence.covers(alert) for silence in self.silences)


def _is_firing(alert: Alert) -> bool:
    return (alert.finding.resolved_at if alert.finding else alert.closed_at) is None


def _is_untold(alert: Alert, telling: Telling | None) -> bool:
    return telling is None or telling.round < alert.round or Severity(telling.severity).rank < alert.severity.rank


def _storms(alerts: list[Alert]) -> list[list[Alert]]:
    by_finding = {alert.finding_id: alert for alert in alerts}
    found, _ = storms.sort_out(alert.finding.as_strike() for alert in alerts if alert.finding)
    return [[by_finding[strike.id] for strike in storm.strikes] for storm in found]


def _few(groups: list[list[Alert]]) -> list[list[Alert]]:
    """Merges the findings of too many groups. An outage keeps its own mail."""
    findings = [group for group in groups if group[0].finding]
    if len(findings) <= MOST_AT_ONCE:
        return groups
    return [*(group for group in groups if not group[0].finding), [alert for group in findings for alert in group]]


def _by_place(alerts: Iterable[Alert]) -> list[list[Alert]]:
    groups: dict[object, list[Alert]] = {}
    for alert in alerts:
        groups.setdefault(alert.place, []).append(alert)
    return list(groups.values())
