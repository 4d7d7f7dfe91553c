"""Runs queries about many rows as one statement, where the database allows that."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import (
    ARRAY,
    ColumnElement,
    Connection,
    Executable,
    Select,
    Text,
    any_,
    bindparam,
    cast,
    func,
    select,
    tuple_,
)
from sqlalchemy.types import NullType

from backfills.records import RunKey
from backfills.storage.batches import batched


class Statements:
    """The queries of one connection to Airflow's database. One about no values is not sent."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self.dialect = connection, connection.dialect.name

    def rows(self, query: Executable) -> Sequence[Any]:
        return self._connection.execute(query).all()

    def rows_in(self, query: Select[*tuple[Any, ...]], key: ColumnElement[Any], values: Collection[Any]) -> list[Any]:
        """The rows whose `key` is one of these values."""
        if values and self.dialect == "postgresql":
            return list(self.rows(query.where(key == any_(_array(values)))))
        return [row for batch in batched(values) for row in self.rows(query.where(key.in_(batch)))]

    def rows_of_runs(self, query: Select[*tuple[Any, ...]], keys: Collection[RunKey]) -> list[Any]:
        """The rows of these runs. The query selects columns named `dag_id` and `run_id`."""
        dag_id, run_id = query.selected_columns["dag_id", "run_id"]
        if not keys:
            return []
        if self.dialect == "postgresql":
            arrays = (cast(_array(each), ARRAY(Text)) for each in zip(*keys, strict=True))
            pairs = func.unnest(*arrays).table_valued("dag_id", "run_id").render_derived()
            return list(self.rows(query.where(tuple_(dag_id, run_id).in_(select(pairs)))))
        return [
            row
            for batch in batched(sorted(keys))
            # SQLite uses no index for the pairs alone.
            for row in self.rows(query.where(dag_id.in_({key[0] for key in batch}), tuple_(dag_id, run_id).in_(batch)))
        ]


def _array(values: Collection[Any]) -> ColumnElement[Any]:
    """One parameter of no type, which PostgreSQL reads as an array. psycopg takes ten times as long to write it."""
    quoted = '","'.join(str(value).replace("\\", "\\\\").replace('"', '\\"') for value in values)
    return bindparam(None, f'{{"{quoted}"}}', type_=NullType())
