from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta

from backfills.models import Backfill
from backfills.progress.forecast import Forecast
from backfills.progress.outcomes import UNSETTLED, Outcome

# One failure in a thousand must still be visible.
NARROWEST_PERCENT = 0.8
_LEFT_TO_RIGHT = [
    *(o for o in reversed(Outcome) if o not in UNSETTLED),
    Outcome.RUNNING,
    Outcome.QUEUED,
    Outcome.WAITING,
]


@dataclass(frozen=True)
class Segment:
    outcome: Outcome
    count: int
    left: str
    width: str


def segments(counts: Mapping[str, int]) -> list[Segment]:
    total = sum(counts.values())
    shares = {o: max(100 * counts[o] / total, NARROWEST_PERCENT) for o in _LEFT_TO_RIGHT if counts.get(o)}
    found, left = [], 0.0
    for outcome, share in shares.items():
        width = 100 * share / sum(shares.values())
        found.append(Segment(outcome, counts[outcome], f"{left:.2f}%", f"{width:.2f}%"))
        left += width
    return found


@dataclass(frozen=True)
class Progress:
    segments: list[Segment]
    forecast: Forecast | None
    time_left: timedelta | None

    @classmethod
    def of(cls, backfill: Backfill) -> "Progress":
        is_blocked = backfill.wait and backfill.wait.is_blocked
        forecast = None if is_blocked or backfill.read_error or backfill.deployment.is_stale else backfill.forecast
        now = backfill.deployment.airflow_now()
        return cls(
            segments(backfill.counts), forecast, forecast.likely - now if forecast and now < forecast.latest else None
        )
