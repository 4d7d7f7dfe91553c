"""Copies an embedded database into PostgreSQL, a row at a time and in one transaction."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from typing import Any

import psycopg
from django.apps import apps
from django.contrib.auth.models import Group, Permission
from django.contrib.contenttypes.models import ContentType
from django.core.management.color import no_style
from django.db import IntegrityError, connection, transaction
from django.db.models import DurationField, Model

from backfills.errors import PlainError
from dashboard.runtime import schema

# Migrating fills these by itself. They are replaced, since the copied rows refer to the source's ids.
SEEDED = (ContentType, Permission, Group)

quoted = connection.ops.quote_name


def move(file: Path, report: Callable[[str, int], None]) -> None:
    """Copy every table of the SQLite file into PostgreSQL.

    `report` hears of each table that had rows. The source is only read.
    """
    models = [model for model in apps.get_models(include_auto_created=True) if not model._meta.proxy]
    tables = ", ".join(quoted(model._meta.db_table) for model in models)
    with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as source:
        try:
            source.execute("BEGIN")
            if schema.is_behind(set(source.execute("SELECT app, name FROM django_migrations"))):
                raise PlainError(f"{file} is from an older release. Run `backfillwatch prepare` on it first.")
            with transaction.atomic(), connection.cursor() as target:
                target.execute(f"LOCK TABLE {tables}")
                _require_empty(models)
                target.execute(f"TRUNCATE {tables}")
                for model in models:
                    if count := _copy(model, source, target.cursor):
                        report(model._meta.db_table, count)
                for statement in connection.ops.sequence_reset_sql(no_style(), models):
                    target.execute(statement)
                target.execute(f"ANALYZE {tables}")
        except sqlite3.Error as error:
            raise PlainError(f"Cannot read {file}: {error}. Nothing was moved.") from None
        except IntegrityError as error:
            raise PlainError(f"Nothing was moved: {str(error).splitlines()[0]}.") from None


def _require_empty(models: list[type[Model]]) -> None:
    if used := [each._meta.db_table for each in models if each not in SEEDED and each._base_manager.exists()]:
        raise PlainError(f"The PostgreSQL database is not empty: it has rows in {used[0]}. Move into a new one.")


def _copy(model: type[Model], source: sqlite3.Connection, target: "psycopg.Cursor[Any]") -> int:
    table, fields = quoted(model._meta.db_table), model._meta.local_concrete_fields
    columns = ", ".join(quoted(str(field.column)) for field in fields)
    rows = source.execute(f"SELECT {columns} FROM {table}")
    durations = [index for index, field in enumerate(fields) if isinstance(field, DurationField)]
    try:
        with target.copy(f"COPY {table} ({columns}) FROM STDIN") as copy:
            for row in _with_durations(rows, durations) if durations else rows:
                copy.write_row(row)
    except (psycopg.DataError, psycopg.IntegrityError) as error:
        cause = error.diag.message_primary or error
        raise PlainError(f"Nothing was moved: PostgreSQL refused a row of {table}: {cause}.") from None
    return target.rowcount


def _with_durations(rows: sqlite3.Cursor, durations: list[int]) -> Iterator[list[Any]]:
    """SQLite holds them as microseconds. All else it holds in a form that PostgreSQL reads."""
    for row in rows:
        yield [
            timedelta(microseconds=value) if index in durations and value is not None else value
            for index, value in enumerate(row)
        ]
