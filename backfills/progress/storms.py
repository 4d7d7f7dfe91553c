"""Tells a storm, many findings of one kind and time, from findings that stand alone."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import NamedTuple

from backfills import wording
from backfills.detectors.fault import Kind, Severity

FEWEST = 10
LONGEST_LULL = timedelta(minutes=2)


class Strike(NamedTuple):
    """As much of a finding as grouping needs. The names are those of its fields."""

    id: int
    deployment_id: int
    dag_id: int
    kind: str
    severity: str
    opened_at: datetime
    occurred_at: datetime | None

    @property
    def at(self) -> datetime:
        return self.occurred_at or self.opened_at


@dataclass(frozen=True)
class Storm:
    """At least `FEWEST` findings of one kind in one deployment, in order of time, with no lull between them."""

    strikes: list[Strike]

    @property
    def first(self) -> Strike:
        return self.strikes[0]

    @property
    def last(self) -> Strike:
        return self.strikes[-1]

    @cached_property
    def severity(self) -> Severity:
        return max(map(Severity, {each.severity for each in self.strikes}), key=lambda level: level.rank)

    def filters(self, deployment: str) -> dict[str, str]:
        """The query of the findings page that lists its findings."""
        span = {"since": self.first.at.isoformat(), "until": self.last.at.isoformat()}
        return {"deployment": deployment, "kind": self.first.kind, **span}

    @property
    def what(self) -> str:
        """A headline that the time completes, such as "5,000 tasks in 300 DAGs lost"."""
        size, dags = len(self.strikes), wording.count(len({each.dag_id for each in self.strikes}), "DAG")
        is_timed = all(each.occurred_at for each in self.strikes)
        if self.first.kind != Kind.STATE_MISMATCH:
            verb = "last active" if is_timed else "found"
            return f"{Kind(self.first.kind).label}: {size:,} backfills of {dags}, {verb}"
        lost = sum(each.severity == Severity.CRITICAL for each in self.strikes)
        fate = "lost" if lost == size else "hit by a state mismatch" + (f", {lost:,} of them lost," if lost else "")
        return f"{size:,} tasks in {dags} {fate}" if is_timed else f"{size:,} tasks in {dags} {fate.rstrip(',')}, found"


def sort_out(strikes: Iterable[Strike]) -> tuple[list[Storm], list[Strike]]:
    """The storms among some findings, and the findings that belong to none."""
    series: dict[tuple[int, str], list[list[Strike]]] = defaultdict(list)
    for strike in sorted(strikes, key=lambda each: each.at):
        spells = series[strike.deployment_id, strike.kind]
        if not spells or strike.at - spells[-1][-1].at > LONGEST_LULL:
            spells.append([])
        spells[-1].append(strike)
    every = [spell for spells in series.values() for spell in spells]
    alone = [strike for spell in every if len(spell) < FEWEST for strike in spell]
    return [Storm(spell) for spell in every if len(spell) >= FEWEST], alone
