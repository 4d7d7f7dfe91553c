"""Re-runs that kept their old conf instead of the backfill's, as they do before Airflow 3.3 (apache/airflow#59043)."""

import json
from datetime import datetime
from typing import Any

from backfills import wording
from backfills.detectors.facts import Facts
from backfills.detectors.fault import Fault, Kind, Severity
from backfills.records import BackfillSnapshot

MOST_KEYS = 3
ADVICE = (
    "Those dates run with settings that you did not ask for. Delete their runs in Airflow and backfill "
    "them again: a new run takes the new conf."
)


def detect(whole: BackfillSnapshot, now: datetime, on_record: Fault | None = None) -> Fault | None:
    wanted = _object(whole.backfill.conf)
    if not wanted:
        return None
    reruns = [(ordinal, run.rerun_conf) for ordinal, run in whole.own_runs() if run.clear_number and not whole.ordered]
    differences = {text: _differences(wanted, _object(text)) for text in {conf for _, conf in reruns}}
    drifted = [(ordinal, differences[conf]) for ordinal, conf in reruns if differences[conf]]
    if not drifted:
        return None
    ordinals, (first, told) = [ordinal for ordinal, _ in drifted], drifted[0]
    return Fault(
        kind=Kind.CONF_DRIFT,
        severity=Severity.WARNING,
        summary=f"{wording.count(len(ordinals), 're-run')} kept the old conf",
        evidence=[
            f"{whole.dates.of(ordinals)} had run before this backfill.",
            f"For {whole.dates.of([first])}, {told}.",
        ],
        advice=ADVICE,
        facts=Facts(ordinals=ordinals).to_stored(),
    )


def _object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _differences(wanted: dict[str, Any], actual: dict[str, Any]) -> str:
    """Only keys are named, since values may be secrets and findings are mailed."""
    keys = [key for key, value in wanted.items() if key not in actual or actual[key] != value]
    return f"{wording.names(keys, MOST_KEYS)} is not as the backfill's conf has it" if keys else ""
