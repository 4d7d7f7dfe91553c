"""Many rows at once, as plain tuples. Building a model instance costs several times what storing its row does."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import lru_cache, partial
from itertools import chain
from operator import attrgetter
from typing import Any

from django.core.exceptions import EmptyResultSet
from django.db import connection
from django.db.models import (
    BooleanField,
    DateTimeField,
    DurationField,
    Expression,
    F,
    Field,
    Func,
    JSONField,
    Lookup,
    Model,
    QuerySet,
    TextField,
)

from backfills.storage.batches import batched

Row = Sequence[Any]
_PAGE = 2000
_SQLITE_PARAMETERS = 999


class JsonText(str):
    """A JSON value that is encoded already, because many rows share it."""


class Among(Lookup):
    """Like `__in`, but the values travel as one parameter, so there may be any number."""

    prepare_rhs = False

    def __init__(self, name: str, values: Collection[int] | Collection[str]) -> None:
        super().__init__(F(name), tuple(values))

    def process_lhs(self, compiler: Any, connection: Any, lhs: Any = None) -> Any:
        if not self.rhs:
            raise EmptyResultSet
        return super().process_lhs(compiler, connection, lhs)

    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        column, parameters = self.process_lhs(compiler, connection)
        return f"{column} = ANY(%s)", [*parameters, list(self.rhs)]

    def as_sqlite(self, compiler: Any, connection: Any) -> Any:
        column, parameters = self.process_lhs(compiler, connection)
        return f"{column} IN (SELECT value FROM json_each(%s))", [*parameters, json.dumps(self.rhs)]


class AmongPairs(Expression):
    """A filter for rows whose two fields are one of these pairs. They too travel as one parameter, or two."""

    conditional = True
    output_field = BooleanField()

    def __init__(self, names: tuple[str, str], pairs: Collection[tuple[int | str, int | str]]) -> None:
        super().__init__()
        self.columns: list[Any] = [F(name) for name in names]
        self.pairs = pairs

    def get_source_expressions(self) -> list[Any]:
        return self.columns

    def set_source_expressions(self, exprs: Sequence[Any]) -> None:
        self.columns = list(exprs)

    def _columns(self, compiler: Any) -> list[str]:
        if not self.pairs:
            raise EmptyResultSet
        return [compiler.compile(column)[0] for column in self.columns]

    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        first, second = self._columns(compiler)
        arrays = [list(each) for each in zip(*self.pairs, strict=True)]
        casts = ", ".join("%s::text[]" if isinstance(each[0], str) else "%s::bigint[]" for each in arrays)
        return f"({first}, {second}) IN (SELECT * FROM unnest({casts}))", arrays

    def as_sqlite(self, compiler: Any, connection: Any) -> Any:
        # SQLite judges by the leftmost column whether an index suits. Only with text there does one suit for both.
        first, second = self._columns(compiler)
        kind = "TEXT" if isinstance(next(iter(self.pairs))[1], str) else "INTEGER"
        values = f"SELECT CAST(json_extract(value, '$[1]') AS {kind}), json_extract(value, '$[0]') FROM json_each(%s)"
        return f"({second}, {first}) IN ({values})", [json.dumps(list(self.pairs))]


class _Zoned(Func):
    template = "(%(expressions)s || '+00:00')"
    output_field = TextField()


def select(rows: QuerySet[Any], *names: str) -> Iterator[tuple[Any, ...]]:
    """Like `values_list`, for text, numbers and times. SQLite gives flags as 0 and 1."""
    query = rows.values_list(*names).query
    is_time = [isinstance(column.output_field, DateTimeField) for column in query.select]
    if connection.vendor == "sqlite":
        # Django would parse each time, and then copy it to add the zone.
        query.select = tuple(_Zoned(each) if time else each for each, time in zip(query.select, is_time, strict=True))
    try:
        statement = query.sql_with_params()
    except EmptyResultSet:
        return
    connection.ensure_connection()
    with connection.wrap_database_errors:
        if connection.vendor == "postgresql":
            with connection.Database.Cursor(connection.connection) as cursor:  # type: ignore[attr-defined]
                cursor.execute(*statement, binary=True)
                while page := cursor.fetchmany(_PAGE):
                    yield from page
            return
        with connection.cursor() as cursor:
            cursor.execute(*statement)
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
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            with connection.wrap_database_errors, cursor.copy(f"COPY {target} FROM STDIN") as copy:
                for each in _prepared(named, rows):
                    copy.write_row(each + defaults)
        else:
            # Binding a value costs more than storing it, so the defaults are written into the statement.
            cursor.execute(f"SELECT {', '.join(['quote(%s)'] * len(others)) or 0}", defaults)
            values = ["%s"] * len(named) + [text.replace("%", "%%") for text in cursor.fetchone()[: len(others)]]
            row = f"({', '.join(values)})"
            # So does running a statement, so each takes many rows.
            batches = list(batched(_prepared(named, rows), _SQLITE_PARAMETERS // len(named)))
            for alike in filter(None, (batches[:-1], batches[-1:])):
                statement = f"INSERT INTO {target} VALUES {', '.join([row] * len(alike[0]))}"
                cursor.executemany(statement, [[*chain.from_iterable(batch)] for batch in alike])


def update(model: type[Model], names: Sequence[str], rows: Sequence[Row]) -> None:
    """Write the named fields of many rows. Each row has the named values, and then its primary key."""
    if not rows:
        return
    fields = _fields(model, [*names, "id"])
    assignments = ", ".join(f"{_quoted(field.column)} = %s" for field in fields[:-1])
    with connection.cursor() as cursor:
        statement = f"UPDATE {_quoted(model._meta.db_table)} SET {assignments} WHERE id = %s"
        cursor.executemany(statement, [*_prepared(fields, rows)])


def save(instances: Sequence[Model], names: Sequence[str]) -> None:
    """Write the named fields of instances of one model."""
    if instances:
        model = type(instances[0])
        values = attrgetter(*(field.attname for field in _fields(model, names)), "pk")
        update(model, names, [values(each) for each in instances])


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
    if isinstance(field, DurationField):
        return partial(field.get_db_prep_value, connection=connection)
    return _sqlite_time if isinstance(field, DateTimeField) and connection.vendor == "sqlite" else None


def _json_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, JsonText) else json.dumps(value)


@lru_cache(maxsize=16_384)  # A run and its ordinal have most of their times in common.
def _sqlite_time(moment: datetime | None) -> str | None:
    """As Django writes it."""
    return (moment if moment.tzinfo is UTC else moment.astimezone(UTC)).isoformat(" ")[:-6] if moment else None
