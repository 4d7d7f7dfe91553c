"""What one cycle reads from Airflow, in one snapshot: only what is live, and one page of the slow sweep.

`updated_at` is no use here. It has no index, and it is not the time of the commit.
"""

from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import Max, Q, QuerySet

from backfills import wording
from backfills.detectors.orphan_backfill import LONGEST_CREATION
from backfills.errors import PlainError
from backfills.models import Backfill, DagRun, Deployment
from backfills.progress.outcomes import Outcome
from backfills.progress.status import ACTIVE, Status
from backfills.records import QUEUED, RUNNING, BackfillRecord, EventRecord, QueueDigest, RunRecord
from backfills.records import RunKey as RunKey
from backfills.storage import bulk
from backfills.storage.bulk import Among
from scheduler.airflow.db.reader import Snapshot
from scheduler.loops.mirror.cursor import Cursor
from scheduler.loops.mirror.ordinals import unlinked_runs
from scheduler.loops.mirror.source import Changes

EVENT_PAGE = 2000
RUN_PAGE = 2000
FIRST_SWEEP_PAGES = 10
LONGEST_REPLICA_LAG = timedelta(minutes=3)
# Log rows are read again for this long: ids commit out of order, and a request is logged before it acts.
LOG_OVERLAP = timedelta(seconds=30)
RUN_ID_OVERLAP = 20
QUEUE_HEAD_MARGIN = 20
MANY_RUNNING = 100


class DatabaseChanges:
    """Gathers one cycle's `Changes` from a snapshot of Airflow's database."""

    def __init__(self, deployment: Deployment, airflow: Snapshot, cursor: Cursor, *, survey: bool) -> None:
        self._deployment, self._airflow = deployment, airflow
        self._our_runs = DagRun.objects.filter(dag__deployment=deployment, removed_at=None)
        self.cursor, self.is_survey = cursor, survey
        self.has_backlog = False
        self.history_starts_at: datetime | None = deployment.history_starts_at
        self.dag_names: set[str] | None = None
        self.runs: dict[RunKey, RunRecord | None] = {}

    def read(self) -> Changes:
        """Ask Airflow. Call it once."""
        deployment, airflow = self._deployment, self._airflow
        self.now, lag = airflow.clock()
        if lag > LONGEST_REPLICA_LAG:  # Its frozen heartbeats would look alive, and nobody would be told.
            raise PlainError(
                f"Its database is a replica, which has had no change since {wording.moment(self.now)}. "
                "Either replication has stopped, or all of Airflow has."
            )
        self.horizon = self.now - timedelta(days=settings.BACKFILLWATCH_HISTORY_DAYS)
        self.cursor = self._checked(self.cursor)
        self.cursor.replica_lag_seconds = lag.total_seconds()
        self.starts_afresh = self.cursor.is_fresh
        self.is_survey |= self.starts_afresh

        self.digests = airflow.queue_digests()
        self._take(self._running_runs())
        self.events = self._read_events()
        self._read_backfills()
        self.empty = [b for b in self.stored if b.status in (Status.CREATING, Status.EMPTY)]
        self.unexplained_ids = airflow.having_ordinals(
            _ids([b for b in self.empty if not b.sum_due or not b.runs.exists()])
        )
        wanted = {(event.dag_id, event.run_id) for event in self.events if event.run_id}
        wanted |= self._unfinished_here() | self._queue_heads() | self._read_other_runs()
        wanted |= set(unlinked_runs(deployment).values_list("backfill__dag__name", "run_id")[:RUN_PAGE])
        wanted -= self.runs.keys()
        self.runs |= dict.fromkeys(wanted)
        self._take(airflow.runs_of(wanted))
        self.has_backlog |= self.cursor.is_first_sweep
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
            definitions_due=self.is_survey or self.cursor.are_definitions_owed,
            dags=self.dags,
            dag_names=self.dag_names,
            backfills=self.backfills,
            stored=self.stored,
            empty=self.empty,
            unexplained_ids=self.unexplained_ids,
            runs=self.runs,
            events=self.events,
            agrees=self.agrees,
        )

    def _running_runs(self) -> list[RunRecord]:
        """The running runs, less those outside backfills if they are many and just as the last cycle stored them."""
        running = self._airflow.running_runs()
        others = frozenset(run for run in running if run.airflow_backfill_id is None)
        # Another process hashes them otherwise, which costs only the comparison that this spares.
        before, self.cursor.others_running = self.cursor.others_running, hash(others)
        self._others_stand = len(others) > MANY_RUNNING and before == hash(others) and not self.is_survey
        return [run for run in running if run.airflow_backfill_id] if self._others_stand else running

    def agrees(self, backfill: Backfill, digest: QueueDigest) -> bool:
        return digest == self.digest_of(backfill)

    def digest_of(self, backfill: Backfill) -> QueueDigest:
        whole = self.digests.get(backfill.airflow_id or 0, QueueDigest())
        unlisted = QueueDigest(*backfill.unlisted_queue)  # It is stored as a list, which may be empty.
        return QueueDigest(size=whole.size - unlisted.size, id_sum=whole.id_sum - unlisted.id_sum)

    def _checked(self, cursor: Cursor) -> Cursor:
        """A fresh cursor if Airflow's database was reset, or restored from a backup, under this one."""
        self._last_run_id = self._airflow.last_run_id()
        if cursor.log_id:
            time = self._airflow.log_time(cursor.log_id)
            # A purge can remove the row too; starting afresh is then needless but harmless.
            if time is None or time.isoformat() != cursor.log_time:
                return Cursor()
        return cursor.model_copy(update={"newest_run_id": min(cursor.newest_run_id, self._last_run_id)})

    def _read_events(self) -> list[EventRecord]:
        events, more_after = self._airflow.events(self.cursor.log_id, EVENT_PAGE)
        self.has_backlog |= more_after is not None
        self.has_all_events = more_after is None
        settled_id = more_after or self._airflow.last_log_id_before(self.now - LOG_OVERLAP)
        if settled_id > self.cursor.log_id and (time := self._airflow.log_time(settled_id)):
            self.cursor.log_id, self.cursor.log_time = settled_id, time.isoformat()
        return events

    def _read_backfills(self) -> None:
        present = self._deployment.backfills.in_airflow()
        live_ids = {run.airflow_backfill_id for run in self.runs.values() if run and run.airflow_backfill_id}
        live_ids |= self.digests.keys()
        if self.is_survey:
            self._survey(present, live_ids)
            return
        live_ids |= self._airflow.open_or_new_backfill_ids(present.aggregate(newest=Max("airflow_id"))["newest"] or 0)
        self.stored = self._unsettled(present, live_ids, Q(created_at__gt=self.now - LONGEST_CREATION))
        self.backfills = self._airflow.backfills(live_ids | _ids(self.stored))
        is_open = Q(is_ordered=True, completed_at=None) | Q(followed_as__gt="", status__in=ACTIVE)
        others = self._deployment.backfills.filter(is_open).values_list("dag__name", flat=True)
        self.dag_names = {*(b.dag_id for b in self.backfills), *others}
        self.dags = self._airflow.dags(self.dag_names)

    def _survey(self, present: QuerySet[Backfill], live_ids: set[int]) -> None:
        """Read every DAG and every backfill's own row. Of the finished backfills, only those that differ go on."""
        theirs = self._airflow.backfills()
        names = ("dag__name" if name == "dag_id" else name for name in BackfillRecord._fields)
        differing = {row[0] for row in set(bulk.select(present, *names)).symmetric_difference(theirs)}
        self.stored = self._unsettled(present, live_ids | differing, Q())
        looked_for = differing | _ids(self.stored)
        self.backfills = [record for record in theirs if record.airflow_id in looked_for]
        self.dags = self._airflow.dags()
        first_run = self._airflow.first_run_queued_at()
        self.history_starts_at = self.horizon if first_run and first_run < self.horizon else None

    def _unsettled(self, present: QuerySet[Backfill], ids: set[int], may_get_runs: Q) -> list[Backfill]:
        # One that is being read is looked at by that read.
        is_active = Q(status__in=ACTIVE) & ~Q(status=Status.READING)
        wanted = Q(Among("airflow_id", ids)) | is_active | Q(sum_due=True) | (Q(status=Status.EMPTY) & may_get_runs)
        return list(present.filter(wanted).select_related("dag").defer("dag__stored_definition"))

    def _unfinished_here(self) -> set[RunKey]:
        running = Q(state=RUNNING, airflow_backfill_id__isnull=False) if self._others_stand else Q(state=RUNNING)
        return _keys(self._our_runs.filter(running | Q(state=QUEUED, airflow_backfill_id=None)))

    def _queue_heads(self) -> set[RunKey]:
        """Runs leave a queue from its head. If others left too, the digest says so afterwards."""
        keys: set[RunKey] = set()
        for backfill in self.stored:
            theirs = self.digest_of(backfill)
            if not backfill.read_due and (backfill.sum_due or backfill.queue_digest != theirs):
                left = max(backfill.runs.filter(outcome=Outcome.QUEUED).count() - theirs.size, 0)
                keys |= _queue_head(backfill, min(left + QUEUE_HEAD_MARGIN, RUN_PAGE))
        return keys

    def _read_other_runs(self) -> set[RunKey]:
        """Read new ids, and on a survey one page of the sweep. Returns ours in that page, to be confirmed."""
        cursor, last_id = self.cursor, self._last_run_id
        if self.starts_afresh:
            cursor.newest_run_id = last_id  # The first sweep covers all that is older.
        upto = self._page_end(cursor.newest_run_id, RUN_PAGE)
        if upto > cursor.newest_run_id or self.is_survey:
            self._take(self._airflow.other_runs(cursor.newest_run_id - RUN_ID_OVERLAP, upto, self.horizon))
        cursor.newest_run_id = upto
        self.has_backlog |= upto < last_id
        # Backfills come first: they are what people are waiting to see.
        unread = self._deployment.backfills.filter(status=Status.READING, read_due=True, read_error="")
        is_its_turn = cursor.is_first_sweep and not (self.starts_afresh or unread.exists())
        if not (self.is_survey or is_its_turn):
            return set()

        after = cursor.swept_run_id
        upto = self._page_end(after, RUN_PAGE * (FIRST_SWEEP_PAGES if is_its_turn else 1))
        self._take(self._airflow.other_runs(after, upto, self.horizon))
        ours = self._our_runs.filter(airflow_backfill_id=None, airflow_id__gt=after)
        if upto < last_id:
            cursor.swept_run_id = upto
            ours = ours.filter(airflow_id__lte=upto)
        else:
            cursor.swept_run_id, cursor.is_first_sweep = 0, False
        return _keys(ours)

    def _page_end(self, after_id: int, runs: int) -> int:
        if self._last_run_id - after_id <= runs:
            return self._last_run_id
        return self._airflow.run_id_after(after_id, runs) or self._last_run_id

    def _take(self, runs: list[RunRecord]) -> None:
        self.runs.update(((run.dag_id, run.run_id), run) for run in runs)


def _ids(backfills: list[Backfill]) -> set[int]:
    return {backfill.airflow_id for backfill in backfills if backfill.airflow_id}


def _keys(runs: QuerySet[DagRun]) -> set[RunKey]:
    return set(bulk.select(runs, "dag__name", "run_id"))


def _queue_head(backfill: Backfill, size: int) -> set[RunKey]:
    head = backfill.runs.filter(outcome=Outcome.QUEUED).order_by("ordinal")[:size]
    return {(backfill.dag.name, run_id) for run_id in head.values_list("dag_run__run_id", flat=True) if run_id}
