"""The questions that every tick asks. Django takes far longer to write their SQL than the database to answer it."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache
from typing import Any

from django.db import connection
from django.db.models import QuerySet
from django.utils import timezone

Question = Callable[[datetime], QuerySet[Any]]

_PLACEHOLDER = datetime(1000, 1, 1, tzinfo=UTC)


def ids(rows_at: Question) -> list[int]:
    """The ids of `rows_at(now)`. It is called only once, so its query may depend on nothing but that exact time."""
    statement, values = _written(rows_at)
    placeholder, now = map(connection.ops.adapt_datetimefield_value, (_PLACEHOLDER, timezone.now()))
    with connection.cursor() as cursor:
        cursor.execute(statement, [now if value == placeholder else value for value in values])
        return [pk for (pk,) in cursor.fetchall()]


@cache
def _written(rows_at: Question) -> tuple[str, tuple[Any, ...]]:
    return rows_at(_PLACEHOLDER).values_list("pk").query.sql_with_params()
