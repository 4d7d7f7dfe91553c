"""A backfill made in Airflow itself is about to run a task again that is marked "never re-run"."""

from datetime import datetime

from backfills import wording
from backfills.detectors.facts import UndoneFacts
from backfills.detectors.fault import Fault, Kind, Severity
from backfills.records import UNFINISHED, BackfillSnapshot

MOST_EVIDENCE_LINES = 5
ADVICE = (
    "Pause the backfill; runs that have started go on. Then mark that task successful in Airflow on those dates, "
    "acknowledge this and resume. If it is meant to run again, only acknowledge this."
)


def detect(whole: BackfillSnapshot, now: datetime, on_record: Fault | None = None) -> Fault | None:
    if not whole.repeats:
        return None
    to_come = {ordinal for ordinal, run in whole.own_runs() if run.state in UNFINISHED}
    found = {task_id: sorted(to_come.intersection(ordinals)) for task_id, ordinals in sorted(whole.repeats.items())}
    if not (found := {task_id: ordinals for task_id, ordinals in found.items() if ordinals}):
        return None
    ordinals = sorted(set().union(*found.values()))
    return Fault(
        kind=Kind.UNWANTED_RERUN,
        severity=Severity.WARNING,
        summary=f"Task {wording.names(list(found), 3)} is marked “never re-run”, and will run again on "
        + wording.count(len(ordinals), "date"),
        evidence=[
            f"Task {task_id} had succeeded on {whole.dates.of(its)}, and this backfill has cleared it."
            for task_id, its in list(found.items())[:MOST_EVIDENCE_LINES]
        ],
        advice=ADVICE,
        facts=UndoneFacts(ordinals=ordinals, task_ids=list(found)).to_stored(),
    )
