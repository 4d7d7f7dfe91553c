"""The DAG's time zone: inferring it from its dates, and warning of a request that was read in another."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

from backfills.planning.dates import zone_names
from backfills.planning.facts import DagFacts, PlanIssue
from backfills.planning.request import Request

# Many zones keep the same time. These stand for the others, because people know them.
_WELL_KNOWN = (
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles"),
    *("Europe/London", "Europe/Berlin", "Europe/Athens", "Australia/Sydney", "Pacific/Auckland"),
)


def zone_that_fits(moments: Sequence[datetime], fits: Callable[[tzinfo], bool], preferred: tzinfo) -> tzinfo | None:
    """A zone that `fits` accepts. None if there is none, or if those that it accepts differ at `moments`."""
    places = [ZoneInfo(name) for name in (*_WELL_KNOWN, *sorted(zone_names())) if not name.startswith("Etc/")]
    by_offsets: dict[tuple[timedelta, ...], tzinfo] = {}
    for zone in (preferred, *places):
        offsets = tuple(moment.astimezone(zone).utcoffset() or timedelta() for moment in moments)
        # One offset is no evidence for any place that has it. Old local times, with seconds, have no other name.
        is_fixed = zone is not preferred and len(set(offsets)) == 1 and not offsets[0].seconds % 60
        by_offsets.setdefault(offsets, timezone(offsets[0]) if is_fixed else zone)
    fitting = [zone for zone in by_offsets.values() if fits(zone)]
    return fitting[0] if moments and len(fitting) == 1 else None


def other_zone(request: Request, dag: DagFacts, planned: Sequence[datetime], own: Sequence[datetime]) -> PlanIssue:
    """Warns that the request gives the dates `planned`, where the DAG's zone gives `own`."""
    assert dag.zone is not None
    describe = replace(request, zone=dag.zone).describe
    whose = (
        f"the schedule of DAG {dag.dag_id} fits {dag.zone}, going by the dates that Airflow lists"
        if dag.is_zone_inferred
        else f"DAG {dag.dag_id} runs in {dag.zone}"
    )
    there = describe(own) if own else "times at which the schedule has no finished period"
    text = (
        f"The dates were read in {request.zone}, but {whose}. As read, they name {describe(planned)}. "
        f"In {dag.zone} they name {there}."
    )
    return PlanIssue("other_zone", "zone", text, {"zone": str(dag.zone)} if own else None)


def unknown_zone(request: Request, dag: DagFacts, now: datetime) -> PlanIssue | None:
    """Warns where a zone was chosen, and matters, but cannot be compared with the DAG's."""
    in_utc = request.read_in(UTC, now)
    if in_utc and in_utc.spans == request.spans:
        return None
    text = (
        f"The dates were read in {request.zone}. The time zone of DAG {dag.dag_id} is not known here, "
        "so check that the plan has the dates that you mean."
    )
    return PlanIssue("unknown_zone", "zone", text)
