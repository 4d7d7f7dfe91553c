"""Reads a backfill's every ordinal from Airflow. A large one is read a page at a time, over many cycles."""

import time
from dataclasses import asdict
from datetime import datetime, timedelta

from django.db.models import F
from django.utils import timezone

from backfills.models import Backfill, Deployment
from backfills.models.changes import assign
from backfills.progress.summary import Summary
from backfills.records import BackfillRecord
from backfills.storage.batches import batched
from scheduler.airflow.api.rest import ApiError
from scheduler.airflow.reading import OrdinalPage, Reader
from scheduler.leases import INTERRUPTIONS, Lease
from scheduler.loops.mirror import ordinals, setbacks, store, tries
from scheduler.loops.mirror.polling_policy import polling_policy_for

PAGE = 5000
BUDGET_SECONDS = 1.5
# Between whole reads a backfill rests for a multiple of the time that the last one took.
REST = 3
AFTER_REFUSAL = setbacks.AFTER_REFUSAL
_WRITTEN_AT_THE_END = (
    "read_due",
    "read_upto",
    "read_at",
    "read_took",
    "sum_due",
    "stored_expectation",
    "order_source",
    "unlisted_queue",
)


class FullRead:
    """Reads and stores every ordinal of the backfills that are due for it."""

    def __init__(self, deployment: Deployment, lease: Lease, database: Reader) -> None:
        self.lease, self.reader = lease, database
        self.policy = polling_policy_for(deployment)
        self.present = deployment.backfills.in_airflow().select_related("dag")
        self.failed_ids: set[int] = set()
        """The backfills whose read failed, other than by a refusal."""

    def read_due(self, *, hurry: bool) -> bool:
        """Read the backfills that are due. True if more is due than one cycle has time for."""
        deadline = time.monotonic() + BUDGET_SECONDS
        # Each gets its first page before any gets a second, so that small ones never wait for a large one.
        order = (F("completed_at").desc(nulls_first=True), "-airflow_id")
        due = self.present.filter(read_due=True).exclude(due_at__gt=timezone.now())
        for backfill in due.filter(read_upto=0).order_by(*order):
            if time.monotonic() > deadline:
                return True
            if hurry or not backfill.was_read_within(REST * backfill.read_took):
                self._read_or_rest(backfill)
        # One that fails rests, and so is no longer due.
        while large := due.filter(read_upto__gt=0).order_by(*order).first():
            self._read_or_rest(large)
            if time.monotonic() > deadline:
                return True
        return False

    def _read_or_rest(self, backfill: Backfill) -> None:
        started = timezone.now()
        try:
            self._read_page(backfill, started)
        except INTERRUPTIONS:
            raise
        except Exception as error:
            if isinstance(error, ApiError) and error.status in (401, 429):
                raise  # About the whole API.
            setbacks.rest_backfill(backfill, self.lease, error, timezone.now() - started)
            if not setbacks.is_refusal(error):
                self.failed_ids.add(backfill.pk)

    def _read_page(self, backfill: Backfill, started: datetime) -> None:
        tasks = tries.FirstTries(backfill)
        with self.reader.snapshot() as airflow:
            now = airflow.now()
            record = next(iter(airflow.backfills([backfill.as_record().airflow_id])), None)
            if record is None or record.created_at != backfill.created_at:
                with self.lease.transaction():
                    store.store_backfills(backfill.deployment, [backfill], [], now)
                return
            page = airflow.ordinal_page(record, after=backfill.read_upto, size=PAGE)
            if self.policy.reads_tries_with_ordinals and not self.reader.gaps.lacks_tasks:
                tasks.read(airflow, page.ordinals)
            if page.unlisted_queue is not None:
                backfill.unlisted_queue = list(page.unlisted_queue)
            has_new_source = assign(backfill, {"order_source": airflow.order_source(record.airflow_id).value})
            # Our plan for it may have been linked to it only since the last read.
            may_have_plan = page.may_renumber and not backfill.stored_expectation
            if page.is_last and (backfill.stored_expectation is None or has_new_source or may_have_plan):
                expected = airflow.expectation(record)
                backfill.stored_expectation = (
                    {"timetable": asdict(expected.timetable), "runs": expected.runs} if expected else {}
                )

        if page.may_renumber:
            with self.lease.transaction():
                affected = ordinals.retire_runs(backfill.deployment, page.replaced_runs, now)
                self.present.filter(pk__in=affected).update(sum_due=True)
                ordinals.renumber(backfill, page.ordinals)
        for batch in batched(page.ordinals, PAGE):
            with self.lease.transaction():
                affected = ordinals.store_ordinals(backfill, batch, now, tasks)
                self.present.filter(pk__in=affected).update(sum_due=True)
        backfill.read_took = timezone.now() - started + (backfill.read_took if page.after else timedelta())
        with self.lease.transaction():
            if page.is_last:
                self._finish(backfill, record, page, now)
            else:
                backfill.read_upto = page.after + PAGE
                backfill.save(update_fields=["read_upto", "read_took"])

    def _finish(self, backfill: Backfill, record: BackfillRecord, page: OrdinalPage, now: datetime) -> None:
        backfill.runs.filter(ordinal__gt=page.ordinals[-1].ordinal if page.ordinals else page.after).delete()
        fields = store.copy_fields(record, backfill)
        backfill.read_due, backfill.read_upto, backfill.read_at = False, 0, timezone.now()
        # Pages read at different moments are no one view, until a later cycle finds that the queue agrees.
        backfill.sum_due = page.after > 0
        if not backfill.sum_due:
            fields += assign(backfill, {"read_error": ""})
        backfill.save(update_fields=[*fields, *_WRITTEN_AT_THE_END])
        if fields:
            backfill.mark_changed()
        if not backfill.sum_due:
            Summary(backfill).save(now)
