"""Who wants which alerts. Several subscriptions of one address make one recipient, who gets one mail."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from django.contrib.auth.models import User
from django.core import signing
from django.db import transaction
from django.db.models import Q

from backfills.batches import batched
from backfills.detectors.fault import Kind, Severity
from backfills.models import Action, Alert, Mail, OptOut, Subscription, Telling, Webhook
from backfills.models.alert import ENDED
from backfills.models.audience import Interest

# A backfill with one of these, if critical, never ends by itself: its launcher would wait for ever.
DEAD_ENDS = (Kind.ORDERED_STOPPED, Kind.STRANDED_RUNS)
_SALT = "backfillwatch.unsubscribe"


@dataclass
class Recipient:
    key: str
    """An address, or a webhook's `recipient`."""
    webhook: Webhook | None = None
    interests: list[Interest] = field(default_factory=list)
    awaited: set[int] = field(default_factory=set)
    """The alerts that say how their own launches ended."""

    def wants(self, alert: Alert) -> bool:
        return self.awaits(alert) or any(interest.wants(alert) for interest in self.interests)

    def awaits(self, alert: Alert) -> bool:
        return alert.pk in self.awaited

    def came_after(self, alert: Alert) -> bool:
        wanting = (interest for interest in self.interests if interest.wants(alert))
        return not self.awaits(alert) and all(interest.created_at > alert.raised_at for interest in wanting)


def recipients(alerts: Sequence[Alert]) -> list[Recipient]:
    """Every subscriber and webhook, and whoever launched the backfills of these alerts."""
    found = {hook.recipient: Recipient(hook.recipient, hook, [hook]) for hook in Webhook.objects.all()}
    for subscription in Subscription.objects.exclude(user__is_active=False).select_related("user"):
        if address := subscription.recipient:
            found.setdefault(address, Recipient(address)).interests.append(subscription)
    launches = _awaited(alerts)
    for user in User.objects.filter(username__in=launches, is_active=True):
        if address := launch_address(user):
            found.setdefault(address, Recipient(address)).awaited |= launches[user.username]
    return list(found.values())


def _awaited(alerts: Sequence[Alert]) -> dict[str, set[int]]:
    """Alert ids by the launcher's username."""
    ends = [a for a in alerts if a.kind == ENDED or (a.kind in DEAD_ENDS and a.severity == Severity.CRITICAL)]
    launchers: dict[int | None, str] = {}
    for batch in batched({alert.backfill_id for alert in ends if alert.backfill_id}):
        launches = Action.objects.filter(backfill__in=batch).exclude(plan=None)
        launchers.update(launches.values_list("backfill", "created_by"))
    found: dict[str, set[int]] = {}
    for alert in ends:
        if name := alert.failed_launch.created_by if alert.failed_launch else launchers.get(alert.backfill_id):
            found.setdefault(name.removesuffix(" (command line)"), set()).add(alert.pk)
    return found


def addresses_of(user: User) -> list[str]:
    own = [user.email.lower(), *(each.recipient for each in user.subscriptions.order_by("pk"))]
    return list(dict.fromkeys(filter(None, own)))


def launch_address(user: User) -> str:
    """Where a user hears of their own launches, if anywhere."""
    address = next(iter(addresses_of(user)), "")
    return "" if OptOut.objects.filter(address=address).exists() else address


@transaction.atomic
def subscribe(subscription: Subscription) -> bool:
    """False if the same subscription was there already."""
    subscription.address = subscription.address.lower()
    OptOut.objects.filter(address=subscription.recipient).delete()
    same = ("user", "address", "deployment", "dag_pattern", "kinds", "least_severity")
    if Subscription.objects.filter(**{name: getattr(subscription, name) for name in same}).exists():
        return False
    subscription.save()
    return True


@transaction.atomic
def unsubscribe(address: str) -> None:
    Subscription.objects.filter(Q(address__iexact=address) | Q(address="", user__email__iexact=address)).delete()
    OptOut.objects.get_or_create(address=address)
    Telling.objects.filter(recipient=address).delete()
    Mail.objects.pending().filter(recipient=address).delete()


def unsubscribe_token(address: str) -> str:
    """It never expires: the link in an old mail must still work."""
    return signing.Signer(salt=_SALT).sign_object(address)


def address_in(token: str) -> str | None:
    try:
        return str(signing.Signer(salt=_SALT).unsign_object(token))
    except signing.BadSignature:
        return None
