"""What every channel shares. Of its failures, a PlainError is worth another try, and Refused is not."""

from typing import Any, Protocol

from django.conf import settings

from backfills.errors import PlainError
from backfills.models import Mail


class Channel(Protocol):
    """A way to deliver what is in the outbox. A module with these two functions is one."""

    def is_set_up(self) -> bool:
        """Whether it can deliver at all. If not, its mail is kept in the dashboard."""

    def deliver(self, mail: Mail) -> None:
        """Hand one mail over, or raise."""


class Refused(PlainError):
    """The mail will never be taken."""


class Deferred(PlainError):
    """This recipient cannot take it now."""


class Barred(PlainError):
    """The server blames our set-up, or itself. That may hold for every recipient, or for this one alone."""


def template_context(mail: Mail) -> dict[str, Any]:
    """What the templates under mail/ are rendered with."""
    site = settings.BACKFILLWATCH_URL or settings.BACKFILLWATCH_LOCAL_URL
    return {"subject": mail.subject, "content": mail.content, "site": site}
