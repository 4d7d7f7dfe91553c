"""Many rows at once, as plain tuples. Building a model instance costs several times what storing its row does."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from django.db import connection
from django.db.models import DateTimeField, F, Field, Func, JSONField, Lookup, Model, QuerySet, TextField

Row = Sequence[Any]
_PAGE = 2000


class JsonText(str):
    """A JSON value that is encoded already, because many rows share it."""


class Among(Lookup):
    """Like `__in`, but the values travel as one parameter, so there may be any number."""

    prepare_rhs = False

    def __init__(self, name: str, values: Collection[int] | Collection[str]) -> None:
        super().__init__(F(name), tuple(values))

    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        column, parameters = self.process_lhs(compiler, connection)
        return f"{column} = ANY(%s)", [*parameters, list(self.rhs)]

    def as_sqlite(self, compiler: Any, connection: Any) -> Any:
        column, parameters = self.process_lhs(compiler, connection)
        return f"{column} IN (SELECT value FROM json_each(%s))", [*parameters, json.dumps(self.rhs)]


def select(rows: QuerySet[Any], *names: str) -> Iterator[tuple[Any, ...]]:
    """Like `values_list`, for text, numbers and times. SQLite gives flags as 0 and 1."""
    query = rows.values_list(*names).query
    is_time = [isinstance(column.output_field, DateTimeField) for column in query.select]
    if connection.vendor == "sqlite":
        # Django would parse each time, and then copy it to add the zone.
        zoned = (Func(name, template="(%(expressions)s || '+00:00')", output_field=TextField()) for name in names)
        query = rows.values_list(*(z if time else n for n, z, time in zip(names, zoned, is_time, strict=True))).query
    connection.ensure_connection()
    with connection.wrap_database_errors:
        if connection.vendor == "postgresql":
            with connection.Database.Cursor(connection.connection) as cursor:  # type: ignore[attr-defined]
                cursor.execute(*query.sql_with_params(), binary=True)
                while page := cursor.fetchmany(_PAGE):
                    yield from page
            return
        with connection.cursor() as cursor:
            cursor.execute(*query.sql_with_params())
            while page := cursor.fetchmany(_PAGE):
                columns = zip(is_time, zip(*page, strict=True), strict=True)
                parse = datetime.fromisoformat
                yield from zip(
                    *([v and parse(v) for v in values] if time else values for time, values in columns), strict=True
                )


def insert(model: type[Model], names: Sequence[str], rows: Sequence[Row]) -> None:
    """Add rows that have the named fields. Fields that are not named get their defaults."""
    if not rows:
        return
    named = _fields(model, names)
    others = [field for field in model._meta.concrete_fields if field not in named and not field.primary_key]
    (defaults,) = _prepared(others, [[field.get_default() for field in others]]) if others else [()]
    target = f"{_quoted(model._meta.db_table)} ({', '.join(_quoted(field.column) for field in named + others)})"
    whole_rows = (row + defaults for row in _prepared(named, rows))
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            with connection.wrap_database_errors, cursor.copy(f"COPY {target} FROM STDIN") as copy:
                for row in whole_rows:
                    copy.write_row(row)
        else:
            cursor.executemany(
                f"INSERT INTO {target} VALUES ({', '.join(['%s'] * len(named + others))})", [*whole_rows]
            )


def update(model: type[Model], names: Sequence[str], rows: Sequence[Row]) -> None:
    """Write the named fields of many rows. Each row has the named values, and then its primary key."""
    if not rows:
        return
    fields = _fields(model, [*names, "id"])
    assignments = ", ".join(f"{_quoted(field.column)} = %s" for field in fields[:-1])
    with connection.cursor() as cursor:
        statement = f"UPDATE {_quoted(model._meta.db_table)} SET {assignments} WHERE id = %s"
        cursor.executemany(statement, [*_prepared(fields, rows)])


def _fields(model: type[Model], names: Sequence[str]) -> list["Field[Any, Any]"]:
    by_name = {field.name: field for field in model._meta.concrete_fields}
    return [by_name[name] for name in names]


def _quoted(name: str | None) -> str:
    return connection.ops.quote_name(name or "")


def _prepared(fields: Sequence["Field[Any, Any]"], rows: Sequence[Row]) -> Iterable[tuple[Any, ...]]:
    columns = zip(fields, zip(*rows, strict=True), strict=True)
    return zip(*(map(adapt, values) if (adapt := _adapter(f)) else values for f, values in columns), strict=True)


def _adapter(field: "Field[Any, Any]") -> Callable[[Any], Any] | None:
    if isinstance(field, JSONField):
        return _json_text
    return _sqlite_time if isinstance(field, DateTimeField) and connection.vendor == "sqlite" else None


def _json_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, JsonText) else json.dumps(value)


@lru_cache(maxsize=16_384)  # A run and its ordinal have most of their times in common.
def _sqlite_time(moment: datetime | None) -> str | None:
    """As Django writes it."""
    return moment.astimezone(UTC).isoformat(" ").removesuffix("+00:00") if moment else None
