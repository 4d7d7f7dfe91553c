"""Works out which dates a backfill covers, and in what order, since the API does not list them."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from backfills.planning.timetable import Timetable, from_summary
from backfills.records import (
    BackfillRecord,
    EventKind,
    OrderSource,
    RunRecord,
)
from scheduler.airflow import events
from scheduler.airflow.api import beat, inference, layouts, partitions
from scheduler.airflow.api.inference import Slot
from scheduler.airflow.api.layouts import Layout, key_of
from scheduler.airflow.api.memory import Memory
from scheduler.airflow.api.rest import Api, ApiError

PURGE = "cli_cleanup_tables"
MOST_TICKS = 200_000
# Younger than this, a backfill with no runs has not had them purged.
TOO_YOUNG_FOR_A_PURGE = timedelta(days=1)


class LayoutFinder:
    """Weighs what is stored, our own plan, the runs and Airflow's log, as they were at `cut`."""

    def __init__(self, api: Api, memory: Memory, cut: datetime) -> None:
        self._api, self._memory, self._cut = api, memory, cut

    def find(self, backfill: BackfillRecord, dag: Any, runs: Sequence[RunRecord], own: Sequence[RunRecord]) -> Layout:
        """The backfill's layout. `dag` is the API's row, `runs` are those in its range, and `own` are its own."""
        stored = self._memory.layout(backfill)
        if stored.source == OrderSource.PLAN and stored.holds(own):
            return stored
        covered = (run for run in runs if inference.covers(backfill, run))
        has_runs = bool(own) or any((run.airflow_backfill_id or 0) >= backfill.airflow_id for run in covered)
        awaits_runs = not (stored.slots or has_runs) and self._is_young(backfill)

        if (plan := self._memory.plan(backfill)).holds(own):
            if awaits_runs:
                return Layout()
            if not has_runs or self._may_have_lost_runs(backfill):
                return plan
            seen = {*map(key_of, runs), *self._memory.had_runs(backfill)}
            return layouts.as_created(plan, seen, own, self._cut) or stored

        if stored.source == OrderSource.EVIDENCE and stored.holds(own):
            return stored
        slots = stored.slots
        if not stored.holds(own):
            slots = layouts.merged(self._slots(backfill, dag, runs), slots)
        is_all_skipped = backfill.completed_at and slots and all(slot.skip_reason for slot in slots)
        if not slots or (awaits_runs and not is_all_skipped):
            if not self._may_hide_ordinals(backfill, runs):
                return Layout()
            if not slots:
                return Layout(source=OrderSource.UNKNOWN)
        is_reversed, source = self._direction(backfill, own)
        return Layout(slots=slots[::-1] if is_reversed else slots, source=source)

    def _slots(self, backfill: BackfillRecord, dag: Any, runs: Sequence[RunRecord]) -> list[Slot]:
        if dag.get("timetable_partitioned") or any(map(partitions.is_partition, runs)):
            members = partitions.members(backfill, runs, self._request(backfill) or "")
            if members or dag.get("timetable_partitioned"):
                return inference.partition_slots(backfill, members)
        timetable = from_summary(dag.get("timetable_summary") or "")
        return inference.slots(backfill, beat.on_the_beat(backfill, runs, timetable), self._ticks(backfill, timetable))

    def _may_hide_ordinals(self, backfill: BackfillRecord, runs: Sequence[RunRecord]) -> bool:
        """Whether a backfill that shows no run may be something else than an orphan."""
        if not self._is_young(backfill):
            return True
        if backfill.completed_at is None:
            return False
        may_have_skipped = any(partitions.is_partition(run) and partitions.is_near(backfill, run) for run in runs)
        return may_have_skipped or bool(self._last_logged([PURGE], after=backfill.created_at.isoformat()))

    def _may_have_lost_runs(self, backfill: BackfillRecord) -> bool:
        logged = self._memory.events(backfill.dag_id)
        was_deletion = any(event.kind == EventKind.DELETED and event.at >= backfill.created_at for event in logged)
        return was_deletion or not self._is_young(backfill)

    def _is_young(self, backfill: BackfillRecord) -> bool:
        return self._cut - backfill.created_at < TOO_YOUNG_FOR_A_PURGE

    def _ticks(self, backfill: BackfillRecord, timetable: Timetable | None) -> list[datetime] | None:
        if (
            timetable is None
            or timetable.roughly_count(backfill.from_date, min(backfill.to_date, backfill.created_at)) > MOST_TICKS
        ):
            return None
        return [each.start for each in timetable.intervals(backfill.from_date, backfill.to_date, backfill.created_at)]

    def _direction(self, backfill: BackfillRecord, own: Sequence[RunRecord]) -> tuple[bool, OrderSource]:
        if (is_reversed := inference.is_reversed([run for run in own if not run.clear_number])) is not None:
            return is_reversed, OrderSource.EVIDENCE
        if (request := self._request(backfill)) is not None:
            return events.asks_for_reverse(request), OrderSource.EVIDENCE
        return False, OrderSource.UNKNOWN

    def _request(self, backfill: BackfillRecord) -> str | None:
        """The body or the command line that asked for it, if the log shows that."""
        after, before = backfill.created_at - timedelta(minutes=15), backfill.created_at
        row = self._last_logged(
            events.CREATIONS, dag_id=backfill.dag_id, after=after.isoformat(), before=before.isoformat()
        )
        return row["extra"] or "" if row else None

    def _last_logged(self, names: Sequence[str], **query: str) -> Any:
        """The newest log row of these events. None if there is none, or this user may not read the log."""
        params = {"included_events": names, "order_by": "-event_log_id", "limit": 1, **query}
        try:
            return next(iter(self._api.call("GET", "/eventLogs", params=params)["event_logs"]), None)
        except ApiError as error:
            if error.status != 403:
                raise
            return None
