"""Where an unfinished backfill stands, as far as our own rows tell."""

from datetime import datetime

from backfills.date_names import DateNames
from backfills.models import Backfill
from backfills.planning.mode_checks import usable_slots
from backfills.progress.outcomes import Outcome
from backfills.progress.wait_evidence import RunAtWork, WaitEvidence


def stored_evidence_of(
    backfill: Backfill, running: list[int], now: datetime, dates: DateNames | None = None
) -> WaitEvidence:
    """What our own rows say of why a backfill waits.

    `running` are the ordinals at work. The mirror adds what only Airflow knows, and so lifts `is_behind`.
    """
    dag, cap = backfill.dag, backfill.max_active_runs
    if backfill.is_ordered:
        cap = usable_slots(cap, dag.max_active_runs, use_all_slots=backfill.use_all_slots)
    return WaitEvidence(
        status=backfill.status,
        cap=cap,
        not_started=backfill.counts.get(Outcome.QUEUED, 0) + backfill.counts.get(Outcome.WAITING, 0),
        running=[RunAtWork(ordinal, now) for ordinal in running],
        is_paused=backfill.is_paused,
        is_ordered=backfill.is_ordered,
        halt_reason=backfill.halt_reason,
        release_error=backfill.release_error,
        release_wait=backfill.release_wait,
        hold=backfill.hold,
        following=backfill.following if backfill.is_followed else None,
        dag_is_paused=dag.is_paused,
        dag_is_stale=dag.is_stale and not dag.is_unread,
        quiet_since=backfill.moved_at,
        dates=dates or (backfill.date_names(running) if running else DateNames()),
        is_behind=True,
        dag_id=dag.name,
        dag_limit=dag.max_active_runs,
    )
