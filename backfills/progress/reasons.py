"""A reason for waiting, and when one that needs a person becomes a finding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from backfills.storage.stored_json import StoredJson

# What has lasted this long is no passing state between two steps of Airflow's, or of a retry of ours.
SETTLES_IN = timedelta(seconds=20)
# For what often mends itself a little later: a restart, a deployment, a worker that is starting.
PATIENCE = timedelta(seconds=90)
# How long the mirror must have seen a reason that `must_last`.
WATCHED_FOR = timedelta(seconds=60)
BEFORE_START, OUTSIDE_WINDOW, AWAITING_CONSENT = "before_start", "outside_window", "awaiting_consent"


class Wait(NamedTuple):
    """What a backfill is waiting for: a code, a sentence and the remedy."""

    cause: str
    sentence: str
    remedy: str = ""
    is_blocked: bool = True
    """False where it goes on by itself, so that an end time still means something."""


@dataclass(frozen=True)
class Reason:
    """A `Wait`, with what a `blocked` finding needs of it."""

    cause: str
    sentence: str
    remedy: str = ""
    is_blocked: bool = True
    alarm_at: datetime | None = None
    """Set if it cannot end unless a person acts. From then on it is a finding."""
    ordinals: Sequence[int] = ()
    is_inferred: bool = False
    must_last: bool = False
    """Airflow does not store since when it has been so, and one sight of it may be a passing state."""

    @property
    def wait(self) -> Wait:
        return Wait(self.cause, self.sentence, self.remedy, self.is_blocked)


class Hold(StoredJson):
    """Why an ordered backfill releases none of its waiting dates just now."""

    cause: str = ""
    sentence: str = ""
    remedy: str = ""
    stuck_since: datetime | None = None
    """Set if it cannot end unless a person acts."""
    ordinals: list[int] = []
    until: datetime | None = None
    """Set if the clock ends it."""
    since: datetime | None = None
    """Set if it becomes a fault by lasting."""

    @property
    def is_rest(self) -> bool:
        """Whether it was asked for, so that nothing else need be said of the backfill meanwhile."""
        return self.cause in (BEFORE_START, OUTSIDE_WINDOW, AWAITING_CONSENT)

    @property
    def reason(self) -> Reason:
        alarm_at = self.stuck_since and later(self.stuck_since)
        needs_a_person = bool(alarm_at) or self.cause == AWAITING_CONSENT
        return Reason(self.cause, self.sentence, self.remedy, needs_a_person, alarm_at, self.ordinals)


def later(*moments: datetime | None, by: timedelta = SETTLES_IN) -> datetime:
    """Some time after the latest of these moments, of which one must be known."""
    return max(filter(None, moments)) + by


def most_pressing(reasons: Iterable[Reason], open_cause: str) -> Reason | None:
    """Of those that need a person: the one that has a finding, or else a deadlock, or else the oldest."""
    ranked = [
        ((each.cause != open_cause, each.cause != "deadlock", each.alarm_at), each) for each in reasons if each.alarm_at
    ]
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None
