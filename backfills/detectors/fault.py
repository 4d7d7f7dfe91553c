from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Kind(StrEnum):
    OUT_OF_ORDER = "out_of_order"
    STRANDED_RUNS = "stranded_runs"
    STATE_MISMATCH = "state_mismatch"
    ORPHAN_BACKFILL = "orphan_backfill"
    STALLED = "stalled"
    CAP_EXCEEDED = "cap_exceeded"
    CONF_DRIFT = "conf_drift"
    MISSING_RUNS = "missing_runs"
    ORDERED_STOPPED = "ordered_stopped"
    BLOCKED = "blocked"
    HIDDEN_FAILURE = "hidden_failure"
    NOTHING_RAN = "nothing_ran"
    UNWANTED_RERUN = "unwanted_rerun"
    STALE_DOWNSTREAM = "stale_downstream"

    @property
    def label(self) -> str:
        return self.value.replace("_", " ").replace("rerun", "re-run").capitalize()


class Severity(StrEnum):
    INFO = "info"
    WARNING = "warning"
    CRITICAL = "critical"

    @property
    def rank(self) -> int:
        return list(Severity).index(self)


# These happened; they do not stop being true when Airflow overwrites the evidence.
PAST_EVENTS = (Kind.OUT_OF_ORDER, Kind.STATE_MISMATCH, Kind.CAP_EXCEEDED)
# Green runs that did not do their work. Worst first, each with what its backfill is called instead of "Succeeded".
UNDONE = {Kind.HIDDEN_FAILURE: "Hidden failures", Kind.NOTHING_RAN: "Work skipped"}


@dataclass(frozen=True)
class Fault:
    """What a detector reports. Stored, it becomes a Finding."""

    kind: Kind
    severity: Severity
    summary: str
    evidence: list[str]
    advice: str
    facts: dict[str, Any] = field(default_factory=dict)
    """The kind's own fields as JSON. Write and read them with its model in `backfills.detectors.facts`."""
    key: str = ""
    """Tells apart several faults of one kind in one backfill or DAG."""

    def as_json(self, *, finding_id: int | None, dag_id: str, backfill_id: int | None) -> dict[str, Any]:
        return {
            "id": finding_id,
            "kind": self.kind.value,
            "severity": self.severity.value,
            "dag_id": dag_id,
            "backfill_id": backfill_id,
            "summary": self.summary,
            "evidence": self.evidence,
            "advice": self.advice,
            **self.facts,
        }
