"""Which dates of a chain wait for which, and so how long the whole takes."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from backfills.linking.reach import Feed

MOST_NEEDS = 1_000_000

Place = tuple[str, datetime]
"""A DAG's id and a logical date."""


class Lane(NamedTuple):
    """One DAG's dates that are still to end."""

    at_once: int
    seconds_each: float
    dates: Sequence[Hashable]
    """Any key for each, in the order of their release."""


def needs_of(feeds: Iterable[Feed], dates: Mapping[str, Sequence[datetime]]) -> dict[Place, set[Place]]:
    """For each of a chain's dates, given by DAG, those among them that it reads."""
    found: dict[Place, set[Place]] = defaultdict(set)
    for feed in feeds:
        inputs = sorted(dates[feed.upstream])
        for date in dates[feed.downstream]:
            found[feed.downstream, date].update((feed.upstream, each) for each in feed.rule.inputs(date, inputs))
    return {place: inputs for place, inputs in found.items() if inputs}


def past_the_limit(feeds: Iterable[Feed], dates: Mapping[str, Sequence[datetime]]) -> Feed | None:
    """The feed with which the needs of these sorted dates come to more than a chain may have."""
    total = 0
    for feed in feeds:
        for date in dates[feed.downstream]:
            if (total := total + len(feed.rule.inputs(date, dates[feed.upstream]))) > MOST_NEEDS:
                return feed
    return None


def seconds_left(
    lanes: Iterable[Lane], needs: Mapping[Any, Iterable[Hashable]], spent: Mapping[Any, float] | None = None
) -> float:
    """When the last date ends, if each starts once its inputs have and a slot is free. Lanes come upstream first.

    `spent` has the seconds that the dates at work have behind them.
    """
    ends: dict[Hashable, float] = {}
    for lane in lanes:
        ends |= _ends(
            lane,
            {key: max((ends.get(each, 0) for each in needs.get(key, ())), default=0) for key in lane.dates},
            spent or {},
        )
    return max(ends.values(), default=0)


def _ends(lane: Lane, ready: Mapping[Any, float], spent: Mapping[Any, float]) -> Iterator[tuple[Hashable, float]]:
    free = [0.0] * min(lane.at_once, len(ready))
    for key in sorted(ready, key=lambda key: (key not in spent, ready[key])):
        end = max(free[0], ready[key]) + max(lane.seconds_each - spent.get(key, 0), lane.seconds_each / 10)
        heapq.heapreplace(free, end)
        yield key, end
