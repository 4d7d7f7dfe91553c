"""Reads backfills' every ordinal from Airflow. Small ones are read together, and a large one over many cycles."""

import time
from dataclasses import asdict
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import F, Max
from django.utils import timezone

from backfills.models import Backfill, BackfillRun, Deployment
from backfills.models.changes import assign
from backfills.progress.status import Status
from backfills.progress.summary import summaries_of
from backfills.records import BackfillRecord
from backfills.storage import bulk
from backfills.storage.batches import batched
from scheduler.airflow.api.rest import ApiError
from scheduler.airflow.reading import AirflowSnapshot, OrdinalPage, Reader
from scheduler.leases import INTERRUPTIONS, Lease
from scheduler.loops.mirror import ordinals, setbacks, store
from scheduler.loops.mirror.polling_policy import polling_policy_for
from scheduler.loops.mirror.tries import FinishedTries

PAGE = 10_000
# A transaction holds up every other writer.
STORED_AT_ONCE = 5000
MOST_TOGETHER = 200
BUDGET_SECONDS = 1.5
# Between whole reads a backfill rests for a multiple of the time that the last one took.
REST = 3
AFTER_REFUSAL = setbacks.AFTER_REFUSAL
_WRITTEN_WITH_A_PAGE = (
    *("read_due", "read_upto", "read_at", "read_took", "sum_due"),
    *("stored_expectation", "order_source", "unlisted_queue"),
)


class _Read(NamedTuple):
    backfill: Backfill
    record: BackfillRecord
    page: OrdinalPage


class FullRead:
    """Reads and stores every ordinal of the backfills that are due for it."""

    def __init__(self, deployment: Deployment, lease: Lease, database: Reader) -> None:
        self.deployment, self.lease, self.reader = deployment, lease, database
        self.policy = polling_policy_for(deployment)
        self.present = deployment.backfills.in_airflow().select_related("dag")
        self.failed_ids: set[int] = set()
        """The backfills whose read failed, other than by a refusal."""

    def read_due(self, *, hurry: bool, spent_seconds: float = 0) -> bool:
        """Read the backfills that are due. True if more is due than one cycle has time for.

        `spent_seconds` is how long the cycle has taken so far.
        """
        deadline = time.monotonic() + max(BUDGET_SECONDS, self.policy.full_read_share * spent_seconds)
        # Each gets its first page before any gets a second, so that small ones never wait for a large one.
        order = (F("completed_at").desc(nulls_first=True), "-airflow_id")
        due = self.present.filter(read_due=True).exclude(due_at__gt=timezone.now()).order_by(*order)
        if not due.exists():
            return False
        fresh = [each for each in due.filter(read_upto=0) if hurry or not each.was_read_within(REST * each.read_took)]
        while fresh:
            if time.monotonic() > deadline:
                return True
            done = self._read_or_rest(fresh[: MOST_TOGETHER if self.policy.reads_in_sets else 1])
            fresh = [each for each in fresh if each not in done]
        # One that fails rests, and so is no longer due.
        while large := due.filter(read_upto__gt=0).first():
            self._read_or_rest([large])
            if time.monotonic() > deadline:
                return True
        return False

    def _read_or_rest(self, backfills: list[Backfill]) -> set[Backfill]:
        """Read the next page of some of these, the first among them. Returns those that were dealt with."""
        started = timezone.now()
        try:
            return self._read(backfills, started)
        except INTERRUPTIONS:
            raise
        except Exception as error:
            if isinstance(error, ApiError) and error.status in (401, 429):
                raise  # About the whole API.
            if len(backfills) == 1:
                setbacks.rest_backfill(backfills[0], self.lease, error, timezone.now() - started)
                self.failed_ids |= set() if setbacks.is_refusal(error) else {backfills[0].pk}
                return set(backfills)
        # Halves, until the one that fails is alone. The failed try may have changed the instances.
        half = backfills[: len(backfills) // 2]
        for each in backfills:
            each.refresh_from_db()
        return self._read_or_rest(half)

    def _read(self, backfills: list[Backfill], started: datetime) -> set[Backfill]:
        tasks = FinishedTries(self.deployment)
        with self.reader.snapshot() as airflow:
            now = airflow.now()
            records = airflow.backfills([each.as_record().airflow_id for each in backfills])
            theirs = {(record.airflow_id, record.created_at): record for record in records}
            found = {
                each: record for each in backfills if (record := theirs.get((each.airflow_id or 0, each.created_at)))
            }
            pages = airflow.ordinal_pages([*found.values()], after=backfills[0].read_upto, size=PAGE) if found else []
            reads = [_Read(*each, page) for each, page in zip(found.items(), pages, strict=False)]
            if self.policy.reads_tries_with_ordinals and not self.reader.gaps.lacks_tasks:
                first = (read.page.ordinals for read in reads if read.backfill.status == Status.READING)
                tasks.read_runs(airflow, (each.run for records in first for each in records))
            _note_sources(airflow, reads)
        if gone := [each for each in backfills if each not in found]:
            with self.lease.transaction():
                store.store_backfills(self.deployment, gone, [], now)
        self._store(reads, tasks, now, started)
        return {*gone, *(read.backfill for read in reads)}

    def _store(self, reads: list[_Read], tasks: FinishedTries, now: datetime, started: datetime) -> None:
        for backfill, _, page in reads:
            if page.may_renumber:
                with self.lease.transaction():
                    self._sum_later(ordinals.retire_runs(self.deployment, page.replaced_runs, now))
                    ordinals.renumber(backfill, page.ordinals)
        parts = [{read.backfill: read.page.ordinals for read in reads}]
        if len(reads) == 1:
            parts = [{reads[0].backfill: batch} for batch in batched(reads[0].page.ordinals, STORED_AT_ONCE)]
        for part in parts:
            with self.lease.transaction():
                self._sum_later(ordinals.store_pages(self.deployment, part, now, tasks))
        took = timezone.now() - started
        with self.lease.transaction():
            self._finish(reads, now, took)

    def _sum_later(self, backfill_pks: set[int]) -> None:
        self.deployment.backfills.mirrored().filter(pk__in=backfill_pks).update(sum_due=True)

    def _finish(self, reads: list[_Read], now: datetime, took: timedelta) -> None:
        ended = [read for read in reads if read.page.is_last]
        stored = BackfillRun.objects.filter(backfill__in=[read.backfill for read in ended])
        last_stored = dict(stored.values_list("backfill").annotate(Max("ordinal")))
        for backfill, _, page in reads:
            backfill.read_took = took / len(reads) + (backfill.read_took if page.after else timedelta())
            backfill.read_upto = 0 if page.is_last else page.after + PAGE
        for backfill, record, page in ended:
            last = page.ordinals[-1].ordinal if page.ordinals else page.after
            if last_stored.get(backfill.pk, 0) > last:
                backfill.runs.filter(ordinal__gt=last).delete()
            # Pages read at different moments are no one view, until a later cycle finds that the queue agrees.
            backfill.read_due, backfill.read_at, backfill.sum_due = False, timezone.now(), page.after > 0
            fields = store.copy_fields(record, backfill) + assign(backfill, {} if page.after else {"read_error": ""})
            if fields:
                backfill.save(update_fields=fields)
                backfill.mark_changed()
        bulk.save([read.backfill for read in reads], _WRITTEN_WITH_A_PAGE)
        summaries = summaries_of([read.backfill for read in ended if not read.page.after])
        self.deployment.mark_backfills_changed([each.backfill.pk for each in summaries if each.store(now)])


def _note_sources(airflow: AirflowSnapshot, reads: list[_Read]) -> None:
    """Take in how each backfill's order is known, and which runs it should have."""
    unknown = []
    for read in reads:
        backfill, record, page = read
        if page.unlisted_queue is not None:
            backfill.unlisted_queue = list(page.unlisted_queue)
        has_new_source = assign(backfill, {"order_source": airflow.order_source(record.airflow_id).value})
        # Our plan for it may have been linked to it only since the last read.
        may_have_plan = page.may_renumber and not backfill.stored_expectation
        if page.is_last and (backfill.stored_expectation is None or has_new_source or may_have_plan):
            unknown.append(read)
        elif has_new_source:
            backfill.stored_expectation = None
    for read, expected in zip(unknown, airflow.expectations([read.record for read in unknown]), strict=True):
        stored = {"timetable": asdict(expected.timetable), "runs": expected.runs} if expected else {}
        read.backfill.stored_expectation = stored
