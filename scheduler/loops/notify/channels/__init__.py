"""The ways in which mail leaves the outbox: one module each, listed here under the name that `Mail.channel` gives."""

from backfills.models import Mail
from scheduler.loops.notify.channels import apprise, email, webhook
from scheduler.loops.notify.channels.base import Barred, Channel, Deferred, Refused

__all__ = ["CHANNELS", "Barred", "Deferred", "Refused", "deliver"]

CHANNELS: dict[str, Channel] = {"email": email, "webhook": webhook, "apprise": apprise}


def deliver(mail: Mail) -> None:
    CHANNELS[mail.channel].deliver(mail)
