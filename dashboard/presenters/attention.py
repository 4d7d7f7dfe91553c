"""A list of findings in which each storm is one entry."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlencode

from backfills.detectors.fault import Severity
from backfills.models import Deployment, Finding
from backfills.models.finding import FindingQuerySet
from backfills.progress import storms
from backfills.progress.storms import Storm, Strike
from backfills.storage import bulk

_RANKS = {level.value: level.rank for level in Severity}


@dataclass(frozen=True)
class StormEntry:
    storm: Storm
    deployment: Deployment
    query: str
    """The filters of the findings page that give just its findings."""


def entries_of(findings: FindingQuerySet) -> list[Storm | Strike]:
    """Worst first, then storms, then newest first."""
    found, alone = storms.sort_out(map(Strike._make, bulk.select(findings, *Strike._fields)))
    found.sort(key=lambda storm: storm.last.at, reverse=True)
    alone.sort(key=lambda strike: (strike.opened_at, strike.id), reverse=True)
    entries: list[Storm | Strike] = [*found, *alone]
    return sorted(entries, key=lambda entry: -_RANKS[entry.severity])


def rows_of(entries: Sequence[Storm | Strike], filters: Mapping[str, str]) -> list[StormEntry | Finding]:
    """What the templates draw for the entries of one page. `filters` are those that chose the findings."""
    alone = [entry.id for entry in entries if isinstance(entry, Strike)]
    findings = Finding.objects.select_related("dag", "backfill", "deployment").in_bulk(alone)
    deployments = Deployment.objects.in_bulk({each.first.deployment_id for each in entries if isinstance(each, Storm)})
    rows: list[StormEntry | Finding | None] = []
    for entry in entries:
        if isinstance(entry, Strike):
            rows.append(findings.get(entry.id))
        elif deployment := deployments.get(entry.first.deployment_id):
            query = {**filters, **entry.filters(deployment.name), "newest": max(each.id for each in entry.strikes)}
            rows.append(
                StormEntry(
                    storm=entry,
                    deployment=deployment,
                    query=urlencode({name: value for name, value in query.items() if value}),
                )
            )
    return list(filter(None, rows))
