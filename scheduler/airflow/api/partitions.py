"""Which partitions a backfill covers.

Airflow reads the bounds as wall-clock times in the timetable's zone, but stores them as the instants that were
sent. The API gives neither that zone nor the offset that they were sent with. A partition's `run_after` is its date.
"""

import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta

from backfills.records import BackfillRecord, RunRecord

# The widest gap between two time zones.
FURTHEST_SHIFT = timedelta(hours=26)
Reading = Callable[[RunRecord], bool]


def is_partition(run: RunRecord) -> bool:
    return bool(run.partition_key) and run.logical_date is None


def is_near(backfill: BackfillRecord, run: RunRecord) -> bool:
    return backfill.from_date - run.run_after <= FURTHEST_SHIFT and run.run_after - backfill.to_date <= FURTHEST_SHIFT


def is_covered(backfill: BackfillRecord, run: RunRecord) -> bool:
    return any(reading(run) for reading in _usual_readings(backfill))


def members(backfill: BackfillRecord, runs: Sequence[RunRecord], request: str) -> list[RunRecord]:
    """A backfill's own runs, and others of partitions that it surely covers. `request` is the logged one, or empty."""
    near = [run for run in runs if is_partition(run) and is_near(backfill, run)]
    own = [run for run in near if run.airflow_backfill_id == backfill.airflow_id]
    windows: list[set[str]] = []
    for readings in (_logged_readings(backfill, request), _usual_readings(backfill)):
        windows = windows or [
            keys
            for reading in readings
            if (keys := {run.partition_key for run in near if reading(run)}) and all(map(reading, own))
        ]
    # Each partition of the true window has a run: the backfill's own, or the one that it was skipped for.
    most = max(map(len, windows), default=0)
    sure = set.intersection(*(keys for keys in windows if len(keys) == most)) if windows else set()
    if dates := [run.run_after for run in own]:
        first, last = min(dates), max(dates)
        sure |= {run.partition_key for run in near if first <= run.run_after <= last}
    return [run for run in near if run.partition_key in sure]


def _usual_readings(backfill: BackfillRecord) -> list[Reading]:
    """The bounds were sent in the timetable's own zone, or in UTC."""
    first, last = backfill.from_date.astimezone(UTC), backfill.to_date.astimezone(UTC)
    return [lambda run: first <= run.run_after <= last, _by_wall_clock(first, last)]


def _logged_readings(backfill: BackfillRecord, request: str) -> list[Reading]:
    try:
        body = json.loads(request)
        first, last = (datetime.fromisoformat(body[name]) for name in ("from_date", "to_date"))
    except (KeyError, TypeError, ValueError):
        return []
    # Refused requests are logged too.
    is_this_one = [at.replace(tzinfo=at.tzinfo or UTC) for at in (first, last)] == [
        backfill.from_date,
        backfill.to_date,
    ]
    return [_by_wall_clock(first, last)] if is_this_one else []


def _by_wall_clock(first: datetime, last: datetime) -> Reading:
    """Unless the DAG formats it otherwise, a key is the partition's time on the timetable's clock."""

    def reading(run: RunRecord) -> bool:
        try:
            wall = datetime.fromisoformat(run.partition_key)
        except ValueError:
            return False
        return first.replace(tzinfo=None) <= wall.replace(tzinfo=None) <= last.replace(tzinfo=None)

    return reading
