"""Finds where a backfill made in Airflow itself will repeat a task that is marked "never re-run"."""

from functools import partial

from django.db.models import Exists, OuterRef

from backfills import never_rerun
from backfills.models import Backfill, BackfillRun, Deployment, NeverRerun
from backfills.progress.outcomes import IN_FLIGHT
from backfills.progress.status import ACTIVE
from scheduler.airflow.reading import Reader
from scheduler.leases import Lease
from scheduler.loops.mirror import setbacks
from scheduler.loops.mirror.polling_policy import polling_policy_for


def mirror_repeats(deployment: Deployment, lease: Lease, reader: Reader) -> bool:
    """Read the next ordinals of one such backfill, if any is unread since the marks changed. True if it did."""
    due = deployment.backfills.in_airflow().filter(
        Exists(NeverRerun.objects.filter(dag=OuterRef("dag"))),
        Exists(BackfillRun.objects.filter(backfill=OuterRef("pk"), ordinal__gt=OuterRef("repeats_read_upto"))),
        status__in=ACTIVE,
        launched_by="",
        read_due=False,
    )
    due = due.exclude(reprocess="none").exclude(dag__name__in=setbacks.resting(deployment, setbacks.Part.TASKS))
    backfill = next((each for each in due.select_related("dag").order_by("pk") if not _may_be_ours(each)), None)
    if backfill is None:
        return False
    read = partial(_read_page, backfill, lease, reader, polling_policy_for(deployment).runs_with_tasks_per_cycle)
    return setbacks.succeeds(deployment, setbacks.Part.TASKS, backfill.dag.name, read)


def _may_be_ours(backfill: Backfill) -> bool:
    memories = (action.typed_memory for action in backfill.dag.actions.filter(finished_at=None))
    return any(memory.is_creating or backfill.airflow_id in memory.backfill_ids for memory in memories)


def _read_page(backfill: Backfill, lease: Lease, reader: Reader, size: int) -> None:
    marks, after = never_rerun.marks(backfill.dag), backfill.repeats_read_upto
    runs = backfill.runs.filter(ordinal__gt=after).order_by("ordinal")
    rows = list(runs.values_list("ordinal", "outcome", "dag_run__run_id")[:size])
    page = {
        (backfill.dag.name, run_id): ordinal for ordinal, outcome, run_id in rows if outcome in IN_FLIGHT and run_id
    }
    with reader.snapshot() as airflow:
        found = airflow.successes(page, list(marks))
    repeats = backfill.stored_repeats if after and backfill.stored_repeats else {}
    for key, successes in found.items():
        for task_id in {each for (each, _), end in successes.items() if end is None or end < backfill.created_at}:
            repeats.setdefault(task_id, []).append(page[key])
    with lease.transaction():
        if never_rerun.marks(backfill.dag) == marks:
            row = Backfill.objects.filter(pk=backfill.pk, repeats_read_upto=after)
            row.update(stored_repeats=repeats, repeats_read_upto=rows[-1][0], sum_due=True, sum_not_before=None)
