"""One module per kind of finding. Each owns its rule, its wording and its advice."""

from collections.abc import Callable, Mapping
from datetime import datetime

from backfills.detectors import (
    cap_exceeded,
    conf_drift,
    hidden_failure,
    missing_runs,
    nothing_ran,
    ordered_stopped,
    orphan_backfill,
    out_of_order,
    stalled,
    stranded_runs,
    unwanted_rerun,
)
from backfills.detectors.fault import Fault, Kind
from backfills.detectors.work import Work
from backfills.records import BackfillSnapshot

Detector = Callable[[BackfillSnapshot, datetime, Fault | None], Fault | None]

# state_mismatch is not here: it judges one log row, which need not belong to a backfill. Nor is blocked, which
# judges a wait.
BACKFILL_DETECTORS: dict[Kind, Detector] = {
    Kind.OUT_OF_ORDER: out_of_order.detect,
    Kind.STRANDED_RUNS: stranded_runs.detect,
    Kind.ORPHAN_BACKFILL: orphan_backfill.detect,
    Kind.STALLED: stalled.detect,
    Kind.CAP_EXCEEDED: cap_exceeded.detect,
    Kind.CONF_DRIFT: conf_drift.detect,
    Kind.MISSING_RUNS: missing_runs.detect,
    Kind.ORDERED_STOPPED: ordered_stopped.detect,
    Kind.UNWANTED_RERUN: unwanted_rerun.detect,
}
# These judge a backfill's tasks, which are read later than its runs.
WORK_DETECTORS: dict[Kind, Callable[[Work, Fault | None], Fault | None]] = {
    Kind.HIDDEN_FAILURE: hidden_failure.detect,
    Kind.NOTHING_RAN: nothing_ran.detect,
}


def detect(whole: BackfillSnapshot, now: datetime, on_record: Mapping[Kind, Fault] | None = None) -> list[Fault]:
    """Every fault of one backfill. `on_record` is what earlier looks found and is still kept."""
    found = (
        rule(whole, now, (on_record or {}).get(kind))
        for kind, rule in BACKFILL_DETECTORS.items()
        if kind not in whole.unjudged
    )
    return [fault for fault in found if fault]


def detect_undone(work: Work, on_record: Mapping[Kind, Fault] | None = None) -> list[Fault]:
    """Every way in which green runs left work undone, worst first. `on_record` has the findings that are open."""
    return list(filter(None, (rule(work, (on_record or {}).get(kind)) for kind, rule in WORK_DETECTORS.items())))
