"""What a column's heading says: whether the column holds the dates or times to run, and in which zone."""

import re
from datetime import tzinfo

from backfills.errors import PlainError
from backfills.planning.dates import parse_zone

LOGICAL_DATE_NAMES = ("logical_date", "execution_date", "ds")
DATE_NAMES = (*LOGICAL_DATE_NAMES, "date", "dates", "day", "days", "dt", "datetime", "timestamp")

ZONE = re.compile(
    r"(?<![^\W_])(?:(?i:utc|gmt)(?: ?[+-][\d:]+)?(?![^\W_])"
    r"|(?:Africa|America|Asia|Atlantic|Australia|Europe|Pacific|US)/[\w/]+)"
)
# How people name a zone. Few of these can be read, but none may be passed over. "Est" is an estimate.
INFORMAL_ZONE = re.compile(
    r"(?<![^\W_])(?!(?-i:Est))(?:(?:[ECMP]|AK|A[CEW]|NZ)[SD]?T|[CEW]ES?T|[BHIJK]ST|SGT|HKT|BRT|MSK"
    r"|eastern|central|mountain|pacific)(?![^\W_])",
    re.IGNORECASE,
)
_TIME_NAME = re.compile(
    r"(?:logical_|partition_|local_)?(?:time|hour|hr|hh|uhrzeit|stunde|heure|hora)(?:_of_day|_local)?"
)
_DURATION_UNIT = re.compile(r"\((?:m?s|sec(?:ond)?s?|min(?:ute)?s?|mm:ss)\)", re.IGNORECASE)
_NOTATION = re.compile(r"hh|yy|\b(?:12|24)|\b(?:h|local|iso|am/pm)\b", re.IGNORECASE)
_ASIDE_NAME = re.compile(
    r"(?:^|_)(?:created|updated?|modified|loaded|checked|exported|reported|raised|logged|detected|resolved|requested"
    r"|(?:start|end)_time|(?<=_)at|notes?|remarks?|comments?|reason|issue|description"
    r"|version|number|(?<!date_)(?<!partition_)id)(?:_|$)"
)


def column_name(heading: str) -> str:
    """A heading as an identifier. For example logical_date, from "Logical Date (UTC)"."""
    words = INFORMAL_ZONE.sub("", ZONE.sub("", heading.partition("(")[0]))
    return "_".join(re.findall(r"[^\W_]+", words.lower()))


def is_date_name(heading: str) -> bool:
    name = column_name(heading)
    return name in DATE_NAMES or bool(re.fullmatch(r"partition|[a-z]+_(?:date|day|partition)", name))


def is_time_name(heading: str) -> bool:
    return bool(_TIME_NAME.fullmatch(column_name(heading))) and not _DURATION_UNIT.search(heading)


def is_aside(heading: str) -> bool:
    """Whether the column describes a row. It may hold dates, but not those to run."""
    return bool(_ASIDE_NAME.search(column_name(heading)))


def zone_in(heading: str, *, has_times: bool) -> str:
    """What a heading such as "Time (UTC)" gives as a zone, whether or not it is one that can be read."""
    if match := ZONE.search(heading):
        return match[0]
    bracketed = heading.partition("(")[2].partition(")")[0].strip()
    names_a_column = is_date_name(heading) or is_time_name(heading) or column_name(heading).endswith("time")
    if match := INFORMAL_ZONE.search(heading if names_a_column else bracketed):
        return match[0]
    return bracketed if has_times and names_a_column and not _NOTATION.search(bracketed) else ""


def parse_column_zone(name: str) -> tzinfo:
    """A zone from a heading or a cell. The zone database keeps EST and MST on winter time all year; people do not."""
    if name.upper() in ("EST", "MST"):
        raise PlainError(
            f"{name!r} may or may not include summer time. Use a name such as America/New_York, "
            "or an offset such as UTC-05:00."
        )
    return parse_zone(name)
