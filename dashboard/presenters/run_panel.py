"""Everything known about one ordinal, for the panel beside the grid."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from backfills.models import Backfill, BackfillRun, LogEvent, TaskTry
from backfills.models.backfill_run import TIME_FIELDS
from backfills.progress.outcomes import LOST, UNSETTLED, Outcome
from backfills.records import EventKind
from scheduler.airflow.api import links

MOST_TRIES = 50

_EXPLANATIONS = {
    Outcome.CANCELLED: "The backfill was cancelled before this run started. Airflow lists it as failed.",
    Outcome.MARKED_SUCCESS: "Someone set this state; the run's tasks did not earn it.",
    Outcome.MARKED_FAILED: "Someone set this state; it is not the result of the run's tasks.",
    Outcome.DELETED: "The run was deleted from Airflow, by hand or by a purge.",
    Outcome.TAKEN_OVER: "A later backfill has re-run this date, and the run is now that backfill's.",
    Outcome.WAITING: "Not released to Airflow yet: the dates before it go first.",
    Outcome.UNKNOWN: "Airflow reports a state that backfillwatch does not know.",
}
_WITHOUT_A_RUN = {
    Outcome.WAITING: "Airflow has not created its run yet: the dates before it go first.",
    Outcome.CANCELLED: "Airflow's schedule went past this date without creating a run. Fill the gap on the DAG's page.",
}
_SKIP_REASONS = {
    "already exists": "This date already had a finished run, which the backfill left alone.",
    "in flight": "This date already had a queued or running run when the backfill was created.",
    "another run": "Another run took this date before its turn came.",
    "no task to clear": "Its run has no tasks, so there was nothing to run again.",
    "passed over": "It was not known whether its clear had landed, and someone chose to skip it.",
}
_REQUESTS = {EventKind.CLEARED: "clear", EventKind.MARKED: "mark as", EventKind.DELETED: "delete"}
_OF_TASKS = {
    EventKind.TASK_EDITED: "{user} asked Airflow to mark {task}, or to note something on it",
    EventKind.HEARTBEAT_LOST: "Try {number} of {task} stopped sending heartbeats",
    EventKind.STUCK_IN_QUEUE: "Airflow gave up on {task}, which was stuck in queued",
}


class Moment(NamedTuple):
    at: datetime
    text: str


@dataclass(frozen=True)
class RunPanel:
    run: BackfillRun
    explanation: str
    took: timedelta | None
    taken_by: Backfill | None
    tries: list[TaskTry]
    history: list[Moment]
    airflow_link: str

    @property
    def shows_tries(self) -> bool:
        """Whether the run's tries are this backfill's to show.

        The tries of a taken-over run are the later backfill's.
        """
        return self.run.start_date is not None and self.run.outcome != Outcome.TAKEN_OVER


def panel_of(backfill: Backfill, ordinal: int) -> RunPanel | None:
    run = backfill.runs.select_related("dag_run").filter(ordinal=ordinal).first()
    if run is None:
        return None
    dag_run, api_url = run.dag_run, backfill.deployment.api_url
    taken_by, tries, link = None, [], ""
    if dag_run:
        # Clearing a task that has never been started leaves a row for a try 0, which is no try.
        real = dag_run.tries.exclude(try_number=0, is_current=False)
        tries = list(real.order_by("task_id", "region", "map_index", "try_number")[:MOST_TRIES])
        if run.outcome == Outcome.TAKEN_OVER:
            taken_by = backfill.dag.backfills.filter(runs__dag_run=dag_run).exclude(pk=backfill.pk).last()
        if api_url and dag_run.removed_at is None:
            link = links.run_page(api_url, backfill.dag.name, dag_run.run_id)
    return RunPanel(
        run=run,
        explanation=_explanation(backfill, run),
        took=run.end_date - run.start_date if run.start_date and run.end_date else None,
        taken_by=taken_by,
        tries=tries,
        history=_history(backfill, run),
        airflow_link=link,
    )


def _explanation(backfill: Backfill, run: BackfillRun) -> str:
    if backfill.is_followed and run.dag_run is None and run.outcome in _WITHOUT_A_RUN:
        return _WITHOUT_A_RUN[Outcome(run.outcome)]
    if run.outcome == Outcome.SKIPPED:
        return _SKIP_REASONS.get(run.skip_reason, f"Airflow's reason: {run.skip_reason}.")
    if run.outcome == Outcome.CANCELLED and run.run_id:
        return "It was never released, so Airflow has this date as it was before."
    text = _EXPLANATIONS.get(Outcome(run.outcome), "")
    if run.outcome in LOST and run.kept_outcome:
        text += f" Its outcome before that: {Outcome(run.kept_outcome).label}."
    return text


def _history(backfill: Backfill, run: BackfillRun) -> list[Moment]:
    events = _logged(backfill, run)
    logged = (Moment(event.at, _event_text(event)) for event in events)
    return sorted([*logged, *_observed(run.full_history, events)], key=lambda moment: moment.at)


def _observed(history: list[dict[str, Any]], events: list[LogEvent]) -> list[Moment]:
    """Airflow's own times where it has them; otherwise the time at which we saw the change."""
    moments: dict[Moment, None] = {}
    end_states: dict[datetime, str] = {}
    for entry in history:
        outcome = Outcome(entry["outcome"])
        times = {name: datetime.fromisoformat(entry[name]) for name in ("seen_at", *TIME_FIELDS) if entry.get(name)}
        for name, text in (("queued_at", "Queued"), ("start_date", "Started")):
            moments |= {Moment(times[name], text): None} if name in times else {}
        if outcome in UNSETTLED:
            continue
        state, ended, seen = outcome.removeprefix("marked_"), times.get("end_date"), times["seen_at"]
        # Marking a run that has ended leaves its end as it was, so that is the time of its first state only.
        if ended and end_states.setdefault(ended, state) != state:
            ended = None
        marks = (e.at for e in events if e.kind == EventKind.MARKED and e.state == state and e.at <= seen)
        if ended and outcome != state:
            ended = max([ended, *marks])
        elif outcome != state:
            ended = max(marks, default=None)
        moments[Moment(ended, outcome.label.capitalize()) if ended else Moment(seen, f"Seen {outcome.label}")] = None
    return list(moments)


def _logged(backfill: Backfill, run: BackfillRun) -> list[LogEvent]:
    if run.dag_run is None:
        return []
    events = LogEvent.objects.filter(
        deployment_id=backfill.deployment_id,
        dag_id=backfill.dag.name,
        run_id=run.dag_run.run_id,
        at__gte=backfill.created_at,
    )
    if run.outcome in LOST:
        events = events.filter(at__lte=run.history[-1]["seen_at"])
    return list(events.order_by("-at")[:MOST_TRIES])


def _event_text(event: LogEvent) -> str:
    if event.kind == EventKind.MISMATCH:
        return f"State mismatch logged for {event.task_id}, try {event.try_number}"
    if told := _OF_TASKS.get(EventKind(event.kind)):
        return told.format(user=event.user or "Someone", task=event.task_id or "a task", number=event.try_number)
    request = f"{_REQUESTS.get(EventKind(event.kind), event.kind)} {event.state}".strip()
    return f"{event.user or 'Someone'} asked Airflow to {request}"
