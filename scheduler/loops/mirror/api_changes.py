"""What one cycle reads through the API. When nothing moves that is three requests, and a share of the sweeps."""

import time
from datetime import datetime, timedelta
from functools import partial

from django.conf import settings
from django.db.models import Max, Q
from django.utils import timezone

from backfills.models import Backfill, Deployment
from backfills.progress.outcomes import Outcome
from backfills.progress.status import MOVING, Status
from backfills.records import BackfillRecord, EventKind, EventRecord, QueueDigest
from scheduler.airflow.api.reader import ApiReader
from scheduler.airflow.api.rest import ApiError
from scheduler.loops.mirror import setbacks
from scheduler.loops.mirror.api_runs import ApiRuns
from scheduler.loops.mirror.cursor import Cursor
from scheduler.loops.mirror.setbacks import Part
from scheduler.loops.mirror.source import Changes

ALL_DAGS_EVERY_SECONDS = 180
SWEEP_A_DAG_EVERY_SECONDS = 30
LOG_OVERLAP = timedelta(seconds=15)
# Ids have gaps where a creation was rolled back or a DAG deleted.
IDS_PROBED_ON_A_SURVEY = 5
MOST_PROBED_PER_CYCLE = 25
DAGS_LISTED_PER_CYCLE = 20
OWED_LISTINGS_PER_SURVEY = 5
AWAITING_RUNS_FOR = timedelta(minutes=15)
# Longer than an idle cycle.
JUST_ACTED = timedelta(seconds=15)
JUST_UNPAUSED = timedelta(hours=1)
PAUSED_POLLED_PER_CYCLE = 2
DEFINITIONS_FOR_TASKS_PER_CYCLE = 3


class ApiChanges:
    """Gathers one cycle's `Changes` through Airflow's API."""

    def __init__(self, deployment: Deployment, airflow: ApiReader, cursor: Cursor, *, survey: bool) -> None:
        self._deployment, self._airflow = deployment, airflow
        self._present = deployment.backfills.in_airflow().select_related("dag")
        self.cursor = cursor.model_copy(deep=True)
        self.starts_afresh, self.is_survey = cursor.is_fresh, survey or cursor.is_fresh
        self.has_backlog, self.history_starts_at = False, None
        self.unexplained_ids: set[int] = set()

    def read(self) -> Changes:
        """Ask Airflow. Call it once."""
        self.events = self._read_events()
        self.now = self._airflow.now()
        self.horizon = self.now - timedelta(days=settings.BACKFILLWATCH_HISTORY_DAYS)
        self._moving = list(self._present.filter(status__in=MOVING, read_due=False))
        is_held = Q(status=Status.PAUSED) | Q(completed_at=None, is_paused=True)
        self._paused = list(self._present.filter(is_held).exclude(due_at__gt=timezone.now()).order_by("airflow_id"))
        swept = self._choose_dag_to_sweep()
        runs = ApiRuns(self._deployment, self._airflow, self.events, survey=self.is_survey)
        runs.read(swept | self._just_unpaused(), self._moving)
        self._maybe_resumed = self._choose_paused(runs.dags_with_starts)
        self._read_backfills(swept)
        self._read_dags(swept)
        runs.follow_resumed(self._resumed())
        self.runs = runs.runs
        self.unexplained_ids |= runs.unexplained_ids
        if self.cursor.is_log_forbidden:
            self.events = self._resumptions_seen()
        self.empty = [each for each in self.stored if each.status in (Status.CREATING, Status.EMPTY)]
        self.cursor.is_fresh = False
        return Changes(
            cursor=self.cursor,
            now=self.now,
            horizon=self.horizon,
            history_starts_at=self.history_starts_at,
            starts_afresh=self.starts_afresh,
            is_survey=self.is_survey,
            has_backlog=self.has_backlog,
            has_all_events=self.has_all_events,
            definitions_due=True,
            dags=self.dags,
            dag_names=self.dag_names,
            backfills=self.backfills,
            stored=self.stored,
            empty=self.empty,
            unexplained_ids=self.unexplained_ids,
            runs=self.runs,
            replaced_runs=self._airflow.take_replaced(),
            events=self.events,
            agrees=self.agrees,
        )

    def agrees(self, backfill: Backfill, digest: QueueDigest) -> bool:
        return backfill.airflow_id not in self.unexplained_ids

    def _read_events(self) -> list[EventRecord]:
        cursor, self.has_all_events = self.cursor, True
        if cursor.is_log_forbidden and not self.is_survey:
            return []
        asked_at = self._airflow.now()
        try:
            after = datetime.fromisoformat(cursor.log_time) if cursor.log_time else None
            events, requested, more_after = self._airflow.events(after)
        except ApiError as error:
            if error.status != 403:
                raise
            cursor.is_log_forbidden = True
            return []
        cursor.is_log_forbidden, cursor.log_time = False, (more_after or asked_at - LOG_OVERLAP).isoformat()
        mismatched = {event.dag_id for event in events if event.kind == EventKind.MISMATCH and event.dag_id}
        cursor.dags_to_list = sorted({*cursor.dags_to_list, *requested, *mismatched})
        self.has_all_events = more_after is None
        self.has_backlog |= not self.has_all_events
        return events

    def _choose_dag_to_sweep(self) -> set[str]:
        cursor = self.cursor
        if abs(time.time() - cursor.dag_swept_at) < SWEEP_A_DAG_EVERY_SECONDS:
            return set()
        names = self._deployment.dags.filter(is_stale=False).order_by("name").values_list("name", flat=True)
        cursor.swept_dag, cursor.dag_swept_at = (
            names.filter(name__gt=cursor.swept_dag).first() or names.first() or "",
            time.time(),
        )
        return {cursor.swept_dag} - {""}

    def _just_unpaused(self) -> set[str]:
        """DAGs that may have begun to catch up, with runs too short to be seen running."""
        recent = (
            each for each in self.events if each.kind == EventKind.DAG_RESUMED and each.at > self.now - JUST_UNPAUSED
        )
        return set(sorted({each.dag_id for each in recent} - {""})[:DAGS_LISTED_PER_CYCLE])

    def _resumed(self) -> list[Backfill]:
        """The backfills that we held as paused, and that Airflow no longer does."""
        backfills, dags = {each.airflow_id: each for each in self.backfills}, {each.dag_id: each for each in self.dags}
        resumed = []
        for backfill in self._paused:
            record = backfills.get(backfill.as_record().airflow_id, backfill)
            dag = dags.get(backfill.dag.name, backfill.dag)
            if not (record.is_paused or dag.is_paused or backfill.read_due):
                resumed.append(backfill)
        return resumed

    def _choose_paused(self, dags_with_starts: set[str]) -> list[Backfill]:
        """The paused backfills to ask about, beside those that the log names."""
        if not self._paused:
            return []
        is_at_work = Q(finished_at=None, due_at__isnull=False)
        acted = self._deployment.actions.filter(is_at_work | Q(finished_at__gt=timezone.now() - JUST_ACTED))
        stirring = {*dags_with_starts, *acted.values_list("dag__name", flat=True)}
        stirring |= {event.dag_id for event in self.events}
        # They take turns. The log misses only an unusual way to unpause, such as a change to Airflow's database.
        paused = sorted(self._paused, key=lambda each: each.as_record().airflow_id <= self.cursor.polled_backfill)
        polled = paused[: PAUSED_POLLED_PER_CYCLE if self.cursor.is_log_forbidden else 1]
        self.cursor.polled_backfill = polled[-1].as_record().airflow_id
        return [each for each in paused if each in polled or each.dag.name in stirring]

    def _read_backfills(self, swept: set[str]) -> None:
        airflow, cursor = self._airflow, self.cursor
        if self.has_all_events:
            owed = setbacks.rested(self._deployment, Part.BACKFILLS)[
                : OWED_LISTINGS_PER_SURVEY if self.is_survey else 0
            ]
            for dag_id in {*cursor.dags_to_list[:DAGS_LISTED_PER_CYCLE], *swept, *owed}:
                self._list_backfills(dag_id)
            cursor.dags_to_list = cursor.dags_to_list[DAGS_LISTED_PER_CYCLE:]
        self.has_backlog |= bool(cursor.dags_to_list)
        # A mismatch that was judged before its backfill is found would belong to none.
        self.has_all_events &= not cursor.dags_to_list
        listed = airflow.listed_backfills
        probed = self._probe([record for each in listed.values() for record in each])
        # A new backfill may follow a deletion of its DAG, which took the earlier ones.
        with_earlier = self._present.filter(dag__name__in={record.dag_id for record in probed})
        for dag_id in set(with_earlier.values_list("dag__name", flat=True)):
            self._list_backfills(dag_id)
        records = [*(record for each in listed.values() for record in each), *probed]

        steered = {event.airflow_backfill_id for event in self.events}
        steered |= {each.airflow_id for each in self._maybe_resumed if each.is_paused}
        awaiting = Q(status=Status.CREATING) | Q(status=Status.EMPTY, created_at__gt=self.now - AWAITING_RUNS_FOR)
        # An open one that is paused changes only by a request.
        is_open = (
            Q(completed_at=None) if self.is_survey else Q(completed_at=None, is_paused=False, dag__is_paused=False)
        )
        unlisted = self._present.exclude(dag__name__in=listed).exclude(due_at__gt=timezone.now())
        watched = list(unlisted.filter(is_open | awaiting | Q(airflow_id__in=steered)))
        for backfill in list(watched):
            number = backfill.as_record().airflow_id
            try:
                records += airflow.backfills([number])
            except ApiError as error:
                if error.is_general:
                    raise
                self.unexplained_ids.add(number)  # The whole read fails too, says why, and gives it a rest.
                watched.remove(backfill)
        self.stored = [*watched, *self._present.filter(dag__name__in=listed)]
        self.backfills = records
        # On SQLite runs appear one by one, so those that seemed deleted may have been still to come.
        has_gaps = Q(counts__has_key=Outcome.DELETED.value, created_at__gt=self.now - AWAITING_RUNS_FOR)
        may_have_runs = self._present.filter(awaiting | has_gaps if self.is_survey else Q(status=Status.CREATING))
        self.unexplained_ids |= {each.as_record().airflow_id for each in may_have_runs}
        self.stored += [each for each in self._moving if each not in self.stored and each.completed_at]
        self.backfills += [
            each.as_record()
            for each in self.stored
            if each.completed_at and each not in watched and each.dag.name not in listed
        ]

    def _list_backfills(self, dag_id: str) -> None:
        setbacks.succeeds(self._deployment, Part.BACKFILLS, dag_id, partial(self._airflow.backfills_of, dag_id))

    def _probe(self, records: list[BackfillRecord]) -> list[BackfillRecord]:
        """Finds backfills whose request was not logged, or that we may not read the log for."""
        stored = self._present.aggregate(newest=Max("airflow_id"))["newest"] or 0
        number = max([stored, *(record.airflow_id for record in records)])
        found: list[BackfillRecord] = []
        misses = IDS_PROBED_ON_A_SURVEY if self.is_survey else 1

        def ask(number: int) -> None:
            found.extend(self._airflow.visible_backfills([number])[0])

        while misses and len(found) < MOST_PROBED_PER_CYCLE:
            number += 1
            setbacks.succeeds(self._deployment, Part.DETAILS, f"Airflow's backfill {number}", partial(ask, number))
            misses -= not (found and found[-1].airflow_id == number)
        self.has_backlog |= len(found) == MOST_PROBED_PER_CYCLE
        return found

    def _read_dags(self, swept: set[str]) -> None:
        airflow, cursor = self._airflow, self.cursor
        ordered = self._deployment.backfills.filter(is_ordered=True, completed_at=None, is_paused=False)
        moving = self._deployment.backfills.mirrored().filter(status__in=MOVING).exclude(due_at__gt=timezone.now())
        at_work = {name for each in (moving, ordered) for name in each.values_list("dag__name", flat=True)}
        at_work.update(
            self._deployment.dags.exclude(late_date=None).values_list("name", flat=True)[:DAGS_LISTED_PER_CYCLE]
        )
        self.dag_names: set[str] | None = None
        is_time = abs(time.time() - cursor.dags_read_at) >= ALL_DAGS_EVERY_SECONDS
        if is_time or any(event.toggles_many_dags for event in self.events):
            cursor.dags_read_at = time.time()
            airflow.read_release()
        else:
            toggles = (EventKind.DAG_PAUSED, EventKind.DAG_RESUMED)
            known = set(self._deployment.dags.filter(is_stale=False).values_list("name", flat=True))
            self.dag_names = at_work | {event.dag_id for event in self.events if event.kind in toggles and event.dag_id}
            self.dag_names |= {each.dag_id for each in self.backfills if each.completed_at is None} - known
            self.dag_names |= {each.dag.name for each in self._maybe_resumed if not each.is_paused}
        self.dags = airflow.dags() if self.dag_names is None else []
        if self.dag_names:
            self.dag_names = {
                name
                for name in self.dag_names
                if setbacks.succeeds(self._deployment, Part.DETAILS, name, partial(self._read_dag, name))
            }
        undefined = self._deployment.dags.filter(name__in=at_work, defined_at=None).values_list("name", flat=True)
        owing = self._deployment.backfills.filter(removed_at=None, tasks_read_upto__isnull=False, dag__defined_at=None)
        owing = owing.exclude(wants_tasks=False).exclude(dag__name__in=setbacks.resting(self._deployment, Part.DETAILS))
        with_tasks = list(owing.values_list("dag__name", flat=True).distinct()[: DEFINITIONS_FOR_TASKS_PER_CYCLE + 1])
        self.has_backlog |= len(with_tasks) > DEFINITIONS_FOR_TASKS_PER_CYCLE
        asked = self._deployment.dags.filter(wants_definition=True).values_list("name", flat=True)
        airflow.definitions_wanted = {*swept, *undefined, *with_tasks, *asked[:DEFINITIONS_FOR_TASKS_PER_CYCLE]}

    def _read_dag(self, dag_id: str) -> None:
        self.dags += self._airflow.dags([dag_id])

    def _resumptions_seen(self) -> list[EventRecord]:
        """In place of the log's, so that the time spent paused is not taken for a stall."""
        was_paused = {(each.airflow_id, each.created_at) for each in self.stored if each.is_paused}
        found = [
            EventRecord(
                airflow_id=0,
                at=self.now,
                kind=EventKind.RESUMED.value,
                dag_id=each.dag_id,
                airflow_backfill_id=each.airflow_id,
            )
            for each in self.backfills
            if not each.is_paused and (each.airflow_id, each.created_at) in was_paused
        ]
        paused_dags = set(self._deployment.dags.filter(is_paused=True).values_list("name", flat=True))
        found += [
            EventRecord(airflow_id=0, at=self.now, kind=EventKind.DAG_RESUMED.value, dag_id=dag.dag_id)
            for dag in self.dags
            if not dag.is_paused and dag.dag_id in paused_dags
        ]
        # An event is known by its id and time. These have ids that Airflow never gives.
        return [event._replace(airflow_id=-number) for number, event in enumerate(found, start=1)]
