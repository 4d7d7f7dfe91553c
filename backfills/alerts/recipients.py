"""Who wants which alerts. Several subscriptions of one address make one recipient, who gets one mail."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from django.contrib.auth.models import User
from django.core import signing
from django.db import transaction
from django.db.models import Prefetch, Q

from backfills import wording
from backfills.detectors.fault import Kind, Severity
from backfills.models import Action, Alert, Backfill, Dag, Mail, OptOut, Plan, Subscription, Telling, Webhook
from backfills.models.alert import ENDED
from backfills.models.audience import Interest, may_hear
from backfills.progress.status import Status
from backfills.rights import Rights, rights_of, users
from backfills.storage.batches import batched

# A backfill with one of these, if critical, never ends by itself: its launcher would wait for ever.
DEAD_ENDS = (Kind.ORDERED_STOPPED, Kind.STRANDED_RUNS, Kind.BLOCKED)
_SALT = "backfillwatch.unsubscribe"


@dataclass
class Recipient:
    key: str
    """An address, or a webhook's `recipient`."""
    webhook: Webhook | None = None
    interests: list[Interest] = field(default_factory=list)
    awaited: set[int] = field(default_factory=set)
    """The alerts that say how their own launches ended, or that an action of theirs has stopped."""
    launchers: list[Rights] = field(default_factory=list)

    @property
    def readers(self) -> list[Rights]:
        """Mail to it may name the DAGs that any of these may see."""
        return [*self.launchers, *(each.reader for each in self.interests)]

    def wants(self, alert: Alert) -> bool:
        return self.awaits(alert) or self.subscribes_to(alert)

    def subscribes_to(self, alert: Alert) -> bool:
        return any(interest.wants(alert) for interest in self.interests)

    def awaits(self, alert: Alert) -> bool:
        return alert.pk in self.awaited

    def came_after(self, alert: Alert) -> bool:
        wanting = (interest for interest in self.interests if interest.wants(alert))
        return not self.awaits(alert) and all(interest.created_at > alert.raised_at for interest in wanting)


def recipients(alerts: Sequence[Alert]) -> list[Recipient]:
    """Every subscriber and webhook, and whoever launched the backfills of these alerts."""
    found = {hook.recipient: Recipient(hook.recipient, hook, [hook]) for hook in Webhook.objects.all()}
    found |= {address: Recipient(address, None, theirs) for address, theirs in subscriptions_by_address().items()}
    for name, awaited in _awaited(alerts).items():
        if (user := _launcher(name)) and (address := launch_address(user)):
            recipient, rights = found.setdefault(address, Recipient(address)), rights_of(user)
            recipient.awaited |= {each.pk for each in alerts if each.pk in awaited and may_hear(rights, each)}
            recipient.launchers.append(rights)
    return list(found.values())


def subscriptions_by_address() -> dict[str, list[Interest]]:
    """The subscriptions of each address.

    Those in force. An account's address can be changed to one that has unsubscribed.
    """
    found: dict[str, list[Interest]] = {}
    barred = {"", *OptOut.objects.values_list("address", flat=True)}
    with_rights = Prefetch("user", users().prefetch_related("teams"))
    known: dict[object, frozenset[int]] = {}
    for subscription in Subscription.objects.exclude(user__is_active=False).prefetch_related(with_rights):
        rights_of(subscription.user, known)  # So that the members of a team share the query for its DAGs.
        if subscription.recipient not in barred:
            found.setdefault(subscription.recipient, []).append(subscription)
    return found


class Audience(NamedTuple):
    """The addresses that will hear of a backfill's end."""

    always: list[str]
    on_failure: list[str]

    def __str__(self) -> str:
        others = wording.names(self.on_failure)
        if self.always:
            told = f"When it ends, mail goes to {wording.names(self.always)}."
            return f"{told} If it fails, also to {others}." if others else told
        if others:
            return f"Nobody will be mailed if it succeeds. If it fails, mail goes to {others}."
        return "Nobody will be mailed when it ends."


def audience_of(plan: Plan, launcher: str) -> Audience:
    subscribed, name = subscriptions_by_address(), plan.request.dag_id
    dag = plan.deployment.dags.filter(name=name).first() or Dag(deployment=plan.deployment, name=name)

    def hearing(status: Status) -> list[str]:
        end = Alert(deployment=plan.deployment, dag=dag, kind=ENDED, detail=status.value)
        return [address for address, theirs in subscribed.items() if any(each.wants(end) for each in theirs)]

    always = list(dict.fromkeys(filter(None, [_address_of_launcher(launcher), *hearing(Status.SUCCESS)])))
    return Audience(always, [address for address in hearing(Status.FAILED) if address not in always])


def _launcher(created_by: str) -> User | None:
    return users().filter(username=created_by.removesuffix(" (command line)"), is_active=True).first()


def _address_of_launcher(created_by: str) -> str:
    return launch_address(user) if (user := _launcher(created_by)) else ""


def _awaited(alerts: Sequence[Alert]) -> dict[str, set[int]]:
    """Alert ids by launcher."""
    ends = [a for a in alerts if a.kind == ENDED or (a.kind in DEAD_ENDS and a.severity == Severity.CRITICAL)]
    launchers: dict[int | None, str] = {}
    for batch in batched({alert.backfill_id for alert in ends if alert.backfill_id}):
        launches = Action.objects.filter(backfill__in=batch).exclude(plan=None)
        launchers.update(launches.values_list("backfill", "created_by"))
        launchers.update(Backfill.objects.filter(pk__in=batch).exclude(chain=None).values_list("pk", "created_by"))
    found: dict[str, set[int]] = {}
    for alert in ends:
        if name := alert.launch.created_by if alert.launch else launchers.get(alert.backfill_id):
            found.setdefault(name, set()).add(alert.pk)
    return found


def addresses_of(user: User) -> list[str]:
    own = [user.email.lower(), *(each.recipient for each in user.subscriptions.order_by("pk"))]
    return list(dict.fromkeys(filter(None, own)))


def accounts_of(address: str) -> list[User]:
    """The users, active or not, whose account or subscription has this address."""
    return list(User.objects.filter(Q(email__iexact=address) | Q(subscriptions__address=address)).distinct())


def launch_address(user: User) -> str:
    """Where a user hears of their own launches, if anywhere."""
    address = next(iter(addresses_of(user)), "")
    return "" if has_unsubscribed(address) else address


def has_unsubscribed(address: str) -> bool:
    return OptOut.objects.filter(address=address).exists()


def allow_again(address: str) -> None:
    """Undo an address's unsubscribing.

    For an admin, or whoever holds the signed link. An account's address is not verified, so it proves nothing.
    """
    OptOut.objects.filter(address=address).delete()


@transaction.atomic
def subscribe(subscription: Subscription) -> bool:
    """Store a subscription. False if the same was there already, whose id it then takes.

    It undoes an unsubscribe, so see `allow_again`.
    """
    subscription.address = subscription.address.lower()
    allow_again(subscription.recipient)
    same = ("user", "address", "least_severity", *Subscription.CHOICES)
    if stored := Subscription.objects.filter(**{name: getattr(subscription, name) for name in same}).first():
        subscription.pk = stored.pk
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
    """The signed part of an address's unsubscribe link. It never expires: the link in an old mail must still work."""
    return signing.Signer(salt=_SALT).sign_object(address)


def address_in(token: str) -> str | None:
    try:
        return str(signing.Signer(salt=_SALT).unsign_object(token))
    except signing.BadSignature:
        return None
