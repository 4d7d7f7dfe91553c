"""What one cycle reads through the API. When nothing moves that is three requests, and a share of the sweeps.

Runs are asked for by state and by known id: `updated_at_gte` makes Airflow scan its whole table.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial

from django.conf import settings
from django.db.models import Max, Q
from django.utils import timezone

from backfills.models import Backfill, BackfillRun, DagRun, Deployment
from backfills.progress.outcomes import LOST, Outcome
from backfills.progress.status import MOVING, Status
from backfills.records import QUEUED, RUNNING, BackfillRecord, EventKind, EventRecord, QueueDigest, RunRecord
from scheduler.airflow.api.reader import ApiReader
from scheduler.airflow.api.rest import ApiError
from scheduler.loops.mirror import setbacks
from scheduler.loops.mirror.cursor import Cursor
from scheduler.loops.mirror.ordinals import unlinked_runs
from scheduler.loops.mirror.setbacks import Part
from scheduler.loops.mirror.source import Changes
from scheduler.loops.mirror.store import RunKey

ALL_DAGS_EVERY_SECONDS = 180
SWEEP_A_DAG_EVERY_SECONDS = 30
LOG_OVERLAP = timedelta(seconds=15)
# Ids have gaps where a creation was rolled back or a DAG deleted.
IDS_PROBED_ON_A_SURVEY = 5
MOST_BY_ID = 25
DAGS_LISTED_PER_CYCLE = 20
OWED_LISTINGS_PER_SURVEY = 5
AWAITING_RUNS_FOR = timedelta(minutes=15)
# Longer than an idle cycle.
JUST_ACTED = timedelta(seconds=15)
PAUSED_POLLED_PER_CYCLE = 2


class ApiChanges:
    """Gathers one cycle's `Changes` through Airflow's API."""

    def __init__(self, deployment: Deployment, airflow: ApiReader, cursor: Cursor, *, survey: bool) -> None:
        self._deployment, self._airflow = deployment, airflow
        self._present = deployment.backfills.filter(is_ordered=False, removed_at=None).select_related("dag")
        self._our_runs = DagRun.objects.filter(dag__deployment=deployment, removed_at=None)
        self.cursor = cursor.model_copy(deep=True)
        self.starts_afresh, self.is_survey = cursor.is_fresh, survey or cursor.is_fresh
        self.has_backlog, self.history_starts_at = False, None
        self.runs: dict[RunKey, RunRecord | None] = {}
        self.unexplained_ids: set[int] = set()
        self._unread_dags: set[str] = set()

    def read(self) -> Changes:
        """Ask Airflow. Call it once."""
        self.events = self._read_events()
        self.now = self._airflow.now()
        self.horizon = self.now - timedelta(days=settings.BACKFILLWATCH_HISTORY_DAYS)
        self._moving = list(self._present.filter(status__in=MOVING, read_due=False))
        is_held = Q(status=Status.PAUSED) | Q(completed_at=None, is_paused=True)
        self._paused = list(self._present.filter(is_held).exclude(due_at__gt=timezone.now()).order_by("airflow_id"))
        swept = self._choose_dag_to_sweep()
        self._read_runs(swept)
        self._maybe_resumed = self._choose_paused()
        self._read_backfills(swept)
        self._read_dags(swept)
        self._follow_resumed()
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

    def _read_runs(self, swept: set[str]) -> None:
        ours = self._our_runs
        self.runs |= {(run.dag_id, run.run_id): run for run in self._airflow.running_runs()}
        were_running = set(ours.filter(state=RUNNING).values_list("dag__name", "run_id"))
        self._dags_with_starts = {dag_id for dag_id, _ in self.runs.keys() - were_running}
        for dag_id in swept:
            self._try_runs(dag_id, partial(self._sweep_runs, dag_id))
        self._by_id(were_running)
        self._by_id(set(unlinked_runs(self._deployment).values_list("backfill__dag__name", "run_id")[:MOST_BY_ID]))
        # No queue is walked for an ordered backfill, and a short run of one is never seen running.
        ordered = BackfillRun.objects.filter(backfill__is_ordered=True).exclude(outcome__in=LOST)
        released = ordered.filter(dag_run__in=ours.filter(state=QUEUED))
        self._by_id(set(released.values_list("dag_run__dag__name", "dag_run__run_id")[:MOST_BY_ID]))
        named = {(event.dag_id, event.run_id) for event in self.events if event.run_id}
        if len(named) <= MOST_BY_ID:
            self._by_id(named)
        else:  # Reading their backfills whole takes fewer requests.
            touched = self._present.filter(dag__name__in={dag_id for dag_id, _ in named})
            self.unexplained_ids |= {each.as_record().airflow_id for each in touched}
        for backfill in self._moving:
            self._try_runs(backfill.dag.name, partial(self._walk_queue, backfill))

        self._settle(set(self.runs))

    def _follow_resumed(self) -> None:
        """The queue of one that we held as paused has not been walked, and short runs may have left it unseen."""
        backfills, dags = {each.airflow_id: each for each in self.backfills}, {each.dag_id: each for each in self.dags}
        known = set(self.runs)
        for backfill in self._paused:
            record, dag = (
                backfills.get(backfill.as_record().airflow_id, backfill),
                dags.get(backfill.dag.name, backfill.dag),
            )
            if not (record.is_paused or dag.is_paused or backfill.read_due):
                self._try_runs(backfill.dag.name, partial(self._walk_queue, backfill))
                if backfill.dag.name in self._unread_dags:
                    self.unexplained_ids.add(backfill.as_record().airflow_id)
        self._settle(self.runs.keys() - known)

    def _settle(self, keys: set[RunKey]) -> None:
        """Attribute these runs, and drop those of any DAG that could not be read."""
        by_dag = defaultdict(list)
        for run in filter(None, map(self.runs.get, keys)):
            by_dag[run.dag_id].append(run)
        for dag_id, runs in by_dag.items():
            self._try_runs(dag_id, partial(self._attribute, dag_id, runs))
        # Part of a DAG's runs would seem to have passed the rest, so its backfills are read whole instead.
        self.runs = {key: run for key, run in self.runs.items() if key[0] not in self._unread_dags}
        named = {event.dag_id for event in self.events if event.run_id}
        unread = self._present.filter(Q(status__in=MOVING) | Q(dag__name__in=named), dag__name__in=self._unread_dags)
        self.unexplained_ids |= {each.as_record().airflow_id for each in unread}

    def _try_runs(self, dag_id: str, read: Callable[[], None]) -> None:
        if not setbacks.succeeds(self._deployment, Part.RUNS, dag_id, read):
            self._unread_dags.add(dag_id)

    def _attribute(self, dag_id: str, runs: list[RunRecord]) -> None:
        self.runs |= {(dag_id, run.run_id): run for run in self._airflow.attribute(dag_id, runs)}

    def _by_id(self, keys: set[RunKey]) -> None:
        for key in keys - self.runs.keys():
            self._try_runs(key[0], partial(self._read_run, key))

    def _read_run(self, key: RunKey) -> None:
        if key not in self.runs:
            self.runs[key] = self._airflow.run(*key)

    def _sweep_runs(self, dag_id: str) -> None:
        """The DAG's latest runs, and which of ours are purged. `airflow db clean` takes those that started first."""
        latest = self._airflow.latest_runs(dag_id)
        self.runs |= {(dag_id, run.run_id): run for run in latest if run.run_type != "backfill"}
        started = self._our_runs.filter(dag__name=dag_id).exclude(start_date=None)
        earliest = started.order_by("start_date").values_list("run_id", flat=True).first()
        if earliest is None or earliest in {run.run_id for run in latest}:
            return
        if first_start := self._airflow.first_start(dag_id):
            started = started.filter(start_date__lt=first_start)
        if dates := dict(started.values_list("run_id", "logical_date")):
            # One of them may only have been cleared since.
            until = max(filter(None, dates.values())) if all(dates.values()) else None
            surviving = self._airflow.runs_until(dag_id, until)
            self.runs |= {(dag_id, run_id): surviving.get(run_id) for run_id in dates}

    def _choose_paused(self) -> list[Backfill]:
        """The paused backfills to ask about, beside those that the log names."""
        if not self._paused:
            return []
        is_at_work = Q(finished_at=None, due_at__isnull=False)
        acted = self._deployment.actions.filter(is_at_work | Q(finished_at__gt=timezone.now() - JUST_ACTED))
        stirring = {*self._dags_with_starts, *acted.values_list("dag__name", flat=True)}
        stirring |= {event.dag_id for event in self.events}
        # They take turns. The log misses only an unusual way to unpause, such as many DAGs at once.
        paused = sorted(self._paused, key=lambda each: each.as_record().airflow_id <= self.cursor.polled_backfill)
        polled = paused[: PAUSED_POLLED_PER_CYCLE if self.cursor.is_log_forbidden else 1]
        self.cursor.polled_backfill = polled[-1].as_record().airflow_id
        return [each for each in paused if each in polled or each.dag.name in stirring]

    def _walk_queue(self, backfill: Backfill) -> None:
        """Runs leave from the head. Read on to the first still queued that no started run has passed."""
        dag_id, number = backfill.dag.name, backfill.as_record().airflow_id
        queue = backfill.runs.filter(outcome=Outcome.QUEUED).order_by("ordinal")
        for position, run_id in enumerate(queue.values_list("dag_run__run_id", flat=True)[: MOST_BY_ID + 1]):
            if position == MOST_BY_ID:
                self.unexplained_ids.add(number)
                return
            self._read_run((dag_id, run_id or ""))
            if (run := self.runs[dag_id, run_id or ""]) and run.state == QUEUED:
                break
        started = [key[1] for key, run in self.runs.items() if key[0] == dag_id and run and run.state != QUEUED]
        still_queued = queue.exclude(dag_run__run_id__in=started).first()
        if still_queued and queue.filter(dag_run__run_id__in=started, ordinal__gt=still_queued.ordinal).exists():
            self.unexplained_ids.add(number)  # A jump, it seems. That is judged only from a whole read.
        elif self.is_survey and still_queued:
            # Airflow's count is later than ours, so it may be lower by what can start in a moment.
            left = queue.exclude(dag_run__run_id__in=started).count() - self._airflow.count_queued(dag_id)
            if left > 3 * backfill.max_active_runs:
                self.unexplained_ids.add(number)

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
                if setbacks.is_general(error):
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

        while misses and len(found) < MOST_BY_ID:
            number += 1
            setbacks.succeeds(self._deployment, Part.DETAILS, f"backfill #{number}", partial(ask, number))
            misses -= not (found and found[-1].airflow_id == number)
        self.has_backlog |= len(found) == MOST_BY_ID
        return found

    def _read_dags(self, swept: set[str]) -> None:
        airflow, cursor = self._airflow, self.cursor
        ordered = self._deployment.backfills.filter(is_ordered=True, completed_at=None, is_paused=False)
        moving = self._present.filter(status__in=MOVING).exclude(due_at__gt=timezone.now())
        at_work = {name for each in (moving, ordered) for name in each.values_list("dag__name", flat=True)}
        self.dag_names: set[str] | None = None
        if abs(time.time() - cursor.dags_read_at) >= ALL_DAGS_EVERY_SECONDS:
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
        airflow.definitions_wanted = swept | set(undefined)

    def _read_dag(self, dag_id: str) -> None:
        self.dags += self._airflow.dags([dag_id])

    def _resumptions_seen(self) -> list[EventRecord]:
        """In place of the log's, so that the time spent paused is not taken for a stall."""
        was_paused = {(each.airflow_id, each.created_at) for each in self.stored if each.is_paused}
        found = [
            EventRecord(0, self.now, EventKind.RESUMED.value, each.dag_id, airflow_backfill_id=each.airflow_id)
            for each in self.backfills
            if not each.is_paused and (each.airflow_id, each.created_at) in was_paused
        ]
        paused_dags = set(self._deployment.dags.filter(is_paused=True).values_list("name", flat=True))
        found += [
            EventRecord(0, self.now, EventKind.DAG_RESUMED.value, dag.dag_id)
            for dag in self.dags
            if not dag.is_paused and dag.dag_id in paused_dags
        ]
        # An event is known by its id and time. These have ids that Airflow never gives.
        return [event._replace(airflow_id=-number) for number, event in enumerate(found, start=1)]
