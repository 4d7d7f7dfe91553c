"""Chooses between a native and an ordered backfill, for a request that leaves that open."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from backfills import wording
from backfills.planning.definition import Definition

if TYPE_CHECKING:
    from backfills.planning.request import Request

RISKY_NATIVE_RUNS = 5000


class KnownDag(NamedTuple):
    """What is stored of a request's DAG."""

    definition: Definition = Definition()
    never_rerun: Sequence[str] = ()

    @property
    def why_not_ordered(self) -> str:
        """What is known beforehand to block an ordered backfill, if anything."""
        if "Partition" in self.definition.timetable_class:
            return "an ordered backfill cannot run partitions"
        if self.definition.catchup and self.definition.past_dependent_tasks:
            return "with catch-up on, depends_on_past ignores the runs of an ordered backfill"
        return ""


class Choice(NamedTuple):
    is_ordered: bool
    reason: str


def choose(request: "Request", dag: KnownDag, *, only_if_needed: bool) -> Choice:
    """With `only_if_needed` it is native, as commands and the API have it, unless that would run the wrong tasks."""
    if request.is_chain:
        return Choice(True, "Airflow's own backfills cannot wait for another DAG's")
    if request.pace.given:
        return Choice(True, "Airflow's own backfills cannot be held back between dates")
    if request.selection.is_partial:
        return Choice(True, "Airflow's own backfills run every task")
    marked = [task_id for task_id in dag.never_rerun if task_id not in request.overruled]
    if marked and request.reprocess != "none" and not dag.why_not_ordered:
        return Choice(True, f"Airflow's own backfills cannot leave out {wording.names(marked)}, marked “never re-run”")
    if only_if_needed:
        return Choice(False, "")
    if request.dates:
        return Choice(True, "Airflow's own backfills take only a range")
    if request.stop_after_failures:
        return Choice(True, "Airflow's own backfills cannot stop after failures")
    if dag.why_not_ordered:
        return Choice(False, dag.why_not_ordered)
    if dag.definition.timetable_class and not dag.definition.timetable:
        return Choice(False, "only Airflow can work out the data intervals of this DAG's timetable")
    if request.cap == 1:
        return Choice(True, "at a cap of one the order usually matters, and Airflow does not guarantee it")
    timetable = dag.definition.timetable
    if timetable and timetable.roughly_count(request.first, request.last) > RISKY_NATIVE_RUNS:
        return Choice(True, f"Airflow takes minutes to create over {RISKY_NATIVE_RUNS:,} runs at once")
    return Choice(False, "nothing here needs more, and it goes on even if backfillwatch is stopped")
