"""The start-order chart: ordinal against start time. In order it is a rising line, so a jump stands out."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from django.utils import timezone

from backfills.models import Outline
from backfills.storage.bulk import Among

MOST_POINTS = 500


class Point(NamedTuple):
    x: str
    y: str
    ordinal: int
    started: str
    is_jump: bool
    is_labelled: bool


class Tick(NamedTuple):
    position: str
    label: str


@dataclass(frozen=True)
class Chart:
    points: list[Point]
    times: list[Tick]
    ordinals: list[Tick]
    every: int


def chart_of(outline: Outline, first: int, last: int, jumpers: Collection[int]) -> Chart | None:
    low, high = max(first, outline.first_started or last + 1), min(last, outline.last_started or 0)
    if low > high:
        return None
    every = (high - low) // MOST_POINTS + 1
    jumps = sorted(ordinal for ordinal in jumpers if first <= ordinal <= last)[:MOST_POINTS]
    sample = outline.backfill.runs.filter(Among("ordinal", {*range(low, high, every), high, *jumps}))
    rows = [(ordinal, at) for ordinal, at in sample.order_by("ordinal").values_list("ordinal", "start_date") if at]
    if not rows:
        return None
    begin, end = min(at for _, at in rows), max(at for _, at in rows)
    span = max(end - begin, timedelta(seconds=2))

    def height(ordinal: int) -> str:
        return f"{100 - 100 * (ordinal - low) / max(high - low, 1):.1f}%"

    points = [
        Point(
            x=f"{100 * (at - begin) / span:.1f}%",
            y=height(ordinal),
            ordinal=ordinal,
            started=_label(at, span),
            is_jump=ordinal in jumpers,
            is_labelled=ordinal in jumps[:1],
        )
        for ordinal, at in rows
    ]
    times = [Tick(f"{50 * half}%", _label(begin + span * half / 2, span)) for half in range(3)]
    ordinals = [Tick(height(ordinal), str(ordinal)) for ordinal in sorted({low, (low + high) // 2, high})]
    return Chart(points, times, ordinals, every)


def _label(at: datetime, span: timedelta) -> str:
    return timezone.localtime(at).strftime("%H:%M:%S" if span < timedelta(hours=12) else "%b %d %H:%M")
