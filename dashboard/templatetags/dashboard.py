"""Filters for times and numbers. Times are in the reader's zone, with UTC on hover."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, time, timedelta
from typing import Any
from urllib.parse import urlencode

from django import template
from django.utils import timezone
from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe

from backfills import actions, repairs, wording
from backfills.hiding import screen
from backfills.linking import rebuilding
from backfills.models import Finding
from backfills.models.action import ActionKind
from backfills.progress.outcomes import Outcome
from scheduler.airflow import releases

register = template.Library()
register.filter("release_notice", releases.notice)

_STORED_MOMENT = re.compile(r"\b(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) UTC\b")


def _time_tag(at: datetime, text: str) -> SafeString:
    return format_html('<time datetime="{}" title="{}">{}</time>', at.isoformat(), wording.moment(at), text)


def _local(at: datetime) -> datetime:
    try:
        return timezone.localtime(at)
    except OverflowError:  # Year 1 or 9999, pushed over the edge by the zone.
        return at


@register.filter
def day_text(at: datetime | None) -> str:
    """A logical date: the day alone where it falls on midnight."""
    if at is None:
        return ""
    local = _local(at)
    return f"{local:%Y-%m-%d}" if local.time() == time() else f"{local:%Y-%m-%d %H:%M}"


@register.filter
def day(at: datetime | None) -> str:
    return _time_tag(at, day_text(at)) if at else "–"


@register.filter
def when(at: datetime | None) -> str:
    return _time_tag(at, f"{_local(at):%Y-%m-%d %H:%M:%S}") if at else "–"


@register.filter
def clock(at: datetime | None) -> str:
    """A time of day. To the minute, with the day only if it is not today."""
    if at is None:
        return "–"
    local = _local(at)
    return _time_tag(at, f"{local:%H:%M}" if local.date() == timezone.localdate() else f"{local:%Y-%m-%d %H:%M}")


@register.filter
def clock_until(first: datetime, last: datetime) -> str:
    """A span between two times of day. One time if both fall in the same minute."""
    if first.timestamp() // 60 == last.timestamp() // 60:
        return clock(last)
    return format_html("{} to {}", clock(first), clock(last))


@register.filter
def clock_span(first: datetime, last: datetime) -> str:
    """The same to end a sentence: "between 09:22 and 09:23", or "at 09:22"."""
    if first.timestamp() // 60 == last.timestamp() // 60:
        return format_html("at {}", clock(last))
    return format_html("between {} and {}", clock(first), clock(last))


@register.filter
def ago(at: datetime | None) -> str:
    if at is None:
        return "never"
    age = timezone.now() - at
    return _time_tag(at, "just now" if age < timedelta(seconds=90) else f"{wording.duration(age)} ago")


@register.filter
def screened(text: str) -> str:
    """Stored text without the names of DAGs that the reader may not see."""
    return screen().text(str(text))


@register.filter
def local_times(text: str) -> SafeString:
    """Stored text, screened and escaped, with its UTC moments shown in the reader's zone."""

    def localise(match: re.Match[str]) -> str:
        try:
            return when(datetime.fromisoformat(match[1]).replace(tzinfo=UTC))
        except ValueError:
            return match[0]

    return mark_safe(_STORED_MOMENT.sub(localise, escape(screened(text))))


@register.filter
def number(value: int) -> str:
    return f"{value:,}"


@register.filter
def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


@register.filter
def outcome_label(outcome: str) -> str:
    return Outcome(outcome).label


@register.filter("at")
def value_at(values: Mapping[str, Any] | str, key: str) -> Any:
    return values.get(key, ()) if isinstance(values, Mapping) else ()


@register.filter
def can_be_repaired(finding: Finding) -> bool:
    return not repairs.refusal(finding)


@register.filter
def can_be_rebuilt(finding: Finding) -> bool:
    return not rebuilding.refusal(finding)


@register.filter
def can_be_paused(finding: Finding) -> bool:
    return finding.backfill is not None and not actions.refusal(finding.backfill, ActionKind.PAUSE)


register.filter("names", wording.names)
register.filter("query", urlencode)
register.filter("duration", wording.duration)
register.filter("count", wording.count)
register.simple_tag(timezone.get_current_timezone_name, name="zone_name")
