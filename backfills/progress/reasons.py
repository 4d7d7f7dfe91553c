"""A reason for waiting, and when one that needs a person becomes a finding."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

# What has lasted this long is no passing state between two steps of Airflow's, or of a retry of ours.
SETTLES_IN = timedelta(seconds=20)
# For what often mends itself a little later: a restart, a deployment, a worker that is starting.
PATIENCE = timedelta(seconds=90)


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

    @property
    def wait(self) -> Wait:
        return Wait(self.cause, self.sentence, self.remedy, self.is_blocked)


def later(*moments: datetime | None, by: timedelta = SETTLES_IN) -> datetime:
    """Some time after the latest of these moments, of which one must be known."""
    return max(filter(None, moments)) + by
