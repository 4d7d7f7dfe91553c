"""Ways into the backfill form that fill it in. Each carries the zone in which its page shows days."""

from collections.abc import Sequence
from datetime import datetime, tzinfo
from typing import NamedTuple
from urllib.parse import urlencode

from django.urls import reverse

from backfills.models import Backfill, Dag
from backfills.progress.coverage import Absence, Backlog, Covered, first_stretch
from backfills.records import Origin

# More would not fit into an address.
MOST_LISTED = 80


class Fill(NamedTuple):
    link: str
    covered: int
    """How many of the dates the link names."""
    total: int


class FormLinks:
    def __init__(self, dag: Dag, zone: tzinfo) -> None:
        self._dag, self._zone = dag, zone

    def form(self, **fields: str) -> str:
        query = {"deployment": self._dag.deployment.name, "dag": self._dag.name, "zone": str(self._zone), **fields}
        return f"{reverse('new_backfill')}?{urlencode(query)}"

    def fill(self, periods: Sequence[Covered], absence: Absence) -> Fill | None:
        """Creates runs on the dates with that absence, and on no other."""
        dates = [period.date for period in periods if period.state == absence]
        if not dates:
            return None
        stretch = first_stretch(periods, absence)
        if len(stretch) < len(dates) <= MOST_LISTED:
            listed = "\n".join(date.astimezone(self._zone).isoformat() for date in dates)
            return Fill(self.form(mode="ordered", dates=listed), len(dates), len(dates))
        link = self.form(from_date=self._tick(stretch[0]), to_date=self._tick(stretch[-1]))
        return Fill(link, len(stretch), len(dates))

    def mark(self, backlog: Backlog, now: datetime) -> str:
        """Marks a backlog successful. The plan is blocked unless it starts where catch-up stands."""
        end = min(now, self._dag.definition.end_date or now).replace(microsecond=0)
        last = self._tick(backlog.last) if backlog.last else self._show(end)
        return self.form(mode="mark_success", from_date=self._tick(self._dag.next_date or backlog.first), to_date=last)

    def _tick(self, logical_date: datetime) -> str:
        return self._show(self._dag.tick_of(logical_date))

    def _show(self, at: datetime) -> str:
        return at.astimezone(self._zone).isoformat(" ")


def request_of(backfill: Backfill) -> dict[str, str]:
    """The fields that run a backfill again. The code is the latest, and no overruling or start is carried over."""
    dag = backfill.dag
    if backfill.typed_request:
        fields = {"zone": "UTC", **backfill.typed_request}
    else:
        ends = (at if backfill.is_native else dag.tick_of(at) for at in (backfill.from_date, backfill.to_date))
        first, last = (at.astimezone(dag.zone).isoformat(" ") for at in ends)
        fields = {
            "from_date": first,
            "to_date": last,
            "zone": str(dag.zone),
            "direction": "reverse" if backfill.is_reversed else "forward",
            "conf": backfill.conf if backfill.has_conf else "",
            "tasks": " ".join(backfill.task_ids or ()),
        }
    if backfill.origin == Origin.CLEAR:  # Its range may have many dates that were not cleared.
        dates = filter(None, backfill.runs.order_by("ordinal").values_list("logical_date", flat=True))
        listed = "\n".join(date.astimezone(dag.zone).isoformat() for date in dates)
        fields |= {"from_date": "", "to_date": "", "dates": listed, "mode": "ordered"}
    return fields | {
        "deployment": backfill.deployment.name,
        "dag": dag.name,
        "max_active_runs": str(max(backfill.max_active_runs, 1)),
        "reprocess": "completed",
        "run_on_latest": "yes",
        "overrule_never_rerun": "",
        "start_at": "",
    }
