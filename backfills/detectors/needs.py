"""Which kinds of finding need Airflow's event log."""

from backfills.detectors.fault import Kind


def without_the_log(*, by_api: bool, may_strand: bool) -> dict[Kind, str]:
    """The kinds that cannot be judged without it, and why. `may_strand`: a native backfill that is not paused."""
    found = {Kind.STATE_MISMATCH: f"{'the API user may not' if by_api else 'backfillwatch cannot'} read the event log"}
    if may_strand:
        found[Kind.STRANDED_RUNS] = "without the event log, an early closing looks like a person's clear"
    # An API user may lack the log for good, and is better off with a rare false alarm of these than with none.
    if not by_api:
        found[Kind.STALLED] = "without the event log, a pause that has just ended looks like a stall"
        found[Kind.CAP_EXCEEDED] = "without the event log, a run that a person marked seems to have run on"
    return found
