"""One module per kind of finding. Each owns its rule, its wording and its advice."""

from collections.abc import Callable, Mapping
from datetime import datetime

from backfills.detectors import (
    cap_exceeded,
    conf_drift,
    missing_runs,
    ordered_stopped,
    orphan_backfill,
    out_of_order,
    stalled,
    stranded_runs,
)
from backfills.detectors.fault import Fault, Kind
from backfills.records import BackfillSnapshot

Detector = Callable[[BackfillSnapshot, datetime, Fault | None], Fault | None]

# state_mismatch is not here: it judges one log row, which need not belong to a backfill.
BACKFILL_DETECTORS: dict[Kind, Detector] = {
    Kind.OUT_OF_ORDER: out_of_order.detect,
    Kind.STRANDED_RUNS: stranded_runs.detect,
    Kind.ORPHAN_BACKFILL: orphan_backfill.detect,
    Kind.STALLED: stalled.detect,
    Kind.CAP_EXCEEDED: cap_exceeded.detect,
    Kind.CONF_DRIFT: conf_drift.detect,
    Kind.MISSING_RUNS: missing_runs.detect,
    Kind.ORDERED_STOPPED: ordered_stopped.detect,
}


def detect(whole: BackfillSnapshot, now: datetime, on_record: Mapping[Kind, Fault] | None = None) -> list[Fault]:
    """Every fault of one backfill. `on_record` is what earlier looks found and is still kept."""
    found = (
        rule(whole, now, (on_record or {}).get(kind))
        for kind, rule in BACKFILL_DETECTORS.items()
        if kind not in whole.unjudged
    )
    return [fault for fault in found if fault]
