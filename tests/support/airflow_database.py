"""Loads the fixtures, which are rows that real Airflows wrote, into a database for a reader to read."""

import json
import lzma
import uuid
from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sa

from scheduler.airflow.db.address import DatabaseAddress

SNAPSHOTS = json.loads(lzma.decompress((Path(__file__).parents[1] / "fixtures/snapshots.json.xz").read_bytes()))
TYPES = {
    "int": sa.Integer,
    "float": sa.Float,
    "bool": sa.Boolean,
    "text": sa.Text,
    "json": sa.JSON(none_as_null=True),
    "time": sa.DateTime(timezone=True),
}


def captured_at(snapshot):
    return datetime.fromisoformat(SNAPSHOTS[snapshot]["now"])


def expected_findings(snapshot):
    cases = SNAPSHOTS[snapshot]["backfills"]
    return [{"backfill_id": int(number), **found} for number, case in cases.items() for found in case["expected"]]


def backfill_id(scenario, snapshot="af332_2_open"):
    return next(int(n) for n, case in SNAPSHOTS[snapshot]["backfills"].items() if case["scenario"] == scenario)


class AirflowDatabase:
    def __init__(self, url):
        self.url = url
        self.engine = sa.create_engine(DatabaseAddress(url).url, poolclass=sa.NullPool)
        if self.engine.name == "sqlite":
            sa.event.listen(self.engine, "connect", lambda raw, _: raw.execute("PRAGMA synchronous = OFF"))
        self.metadata = sa.MetaData()
        self.shift = None

    def load(self, snapshot, *, as_of_now=True, rows=True):
        """Replace everything. Times are moved so that the first snapshot loaded was captured just now."""
        if self.shift is None:
            self.shift = (datetime.now(UTC) if as_of_now else captured_at(snapshot)) - captured_at(snapshot)
        with self.engine.begin() as connection:
            self.metadata.drop_all(connection)
            self.metadata.clear()
            for name, content in SNAPSHOTS[snapshot]["tables"].items():
                columns = content["columns"]
                table = sa.Table(name, self.metadata, *(sa.Column(c, TYPES[kind]) for c, kind in columns.items()))
                table.create(connection)
                if rows and content["rows"]:
                    connection.execute(table.insert(), [self._row(columns, values) for values in content["rows"]])
        return self

    def _row(self, columns, values):
        row = dict(zip(columns, values, strict=True))
        for name, kind in columns.items():
            if kind == "time" and row[name]:
                time = datetime.fromisoformat(row[name])
                is_data = name.startswith(("logical", "from_", "to_", "data_interval", "next_dagrun"))
                row[name] = time if is_data else time + self.shift
        return row

    def sql(self, *statements):
        with self.engine.begin() as connection:
            for statement in statements:
                connection.exec_driver_sql(statement)

    def rows(self, name, **where):
        table = self.metadata.tables[name]
        with self.engine.connect() as connection:
            return connection.execute(table.select().filter_by(**where).order_by(table.c[0])).all()

    def update(self, name, where, **values):
        with self.engine.begin() as connection:
            assert connection.execute(self.metadata.tables[name].update().filter_by(**where).values(**values)).rowcount

    def delete(self, name, **where):
        with self.engine.begin() as connection:
            assert connection.execute(self.metadata.tables[name].delete().filter_by(**where)).rowcount

    def insert(self, name, **values):
        """Returns the new row's id, in tables that have one."""
        table = self.metadata.tables[name]
        with self.engine.begin() as connection:
            if "id" in table.c and "id" not in values:
                values["id"] = (connection.scalar(sa.select(sa.func.max(table.c.id))) or 0) + 1
            connection.execute(table.insert().values(**values))
        return values.get("id")

    def run_at(self, backfill, ordinal):
        (link,) = self.rows("backfill_dag_run", backfill_id=backfill, sort_ordinal=ordinal)
        return self.rows("dag_run", id=link.dag_run_id)[0]

    def update_run(self, backfill, ordinal, **values):
        self.update("dag_run", {"id": self.run_at(backfill, ordinal).id}, **values)

    def log(self, event, run=None, **values):
        named = {"dag_id": run.dag_id, "run_id": run.run_id} if run else {}
        return self.insert("log", **{"event": event, "dttm": datetime.now(UTC), **named, **values})

    def downgrade_to_3_0(self):
        """Drop the columns that Airflow 3.0.6 lacks, and the log events that it does not write."""
        added = {
            "backfill": ["triggering_user_name"],
            "backfill_dag_run": ["partition_key"],
            "dag_run": ["created_at", "triggering_user_name", "partition_key", "partition_date"],
            "task_instance": ["retry_reason", "retry_delay_override"],
        }
        self.sql(*(f"ALTER TABLE {table} DROP COLUMN {name}" for table in added for name in added[table]))
        self.sql("DELETE FROM log WHERE event IN ('running', 'deferred', 'success', 'up_for_retry')")

    def set_revision(self, revision):
        self.sql(
            "CREATE TABLE alembic_version (version_num text)", f"INSERT INTO alembic_version VALUES ('{revision}')"
        )

    def upgrade_to_3_4(self):
        """Store the tries as Airflow 3.4.0 does, each as a row of task_instance. The live tests read its own."""
        kept = "dag_id, run_id, task_id, try_number, state, start_date, end_date"
        same_try = " AND ".join(f"t.{name} = h.{name}" for name in ("dag_id", "run_id", "task_id", "try_number"))
        self.sql(
            "ALTER TABLE task_instance ADD COLUMN id text",
            "ALTER TABLE task_instance RENAME COLUMN map_index TO region_index",
            f"ALTER TABLE task_instance ADD COLUMN region_id text DEFAULT '{uuid.UUID(int=0).hex}'",
            "ALTER TABLE task_instance ADD COLUMN working_set boolean DEFAULT true",
            "UPDATE task_instance AS t SET try_number = try_number + 1, start_date = NULL, end_date = NULL WHERE EXISTS"
            f" (SELECT 1 FROM task_instance_history h WHERE {same_try} AND t.region_index = h.map_index)",
            f"INSERT INTO task_instance ({kept}, region_index, working_set)"
            f" SELECT {kept}, map_index, NULL FROM task_instance_history",
            "DROP TABLE task_instance_history",
            "CREATE TABLE dynamic_region (id text, node_id text, parent_region_id text)",
            "ALTER TABLE log ADD COLUMN task_instance_id text",
        )
        self.metadata.clear()
        self.metadata.reflect(self.engine)
        return self


class MigratedMySQL(AirflowDatabase):
    """Puts the rows into tables that Airflow itself has made."""

    def __init__(self, url):
        super().__init__(url)
        # The fixtures leave out tables that these refer to.
        session = {"init_command": "SET time_zone = '+00:00', foreign_key_checks = 0"}
        self.engine = sa.create_engine(self.engine.url, poolclass=sa.NullPool, connect_args=session)

    def load(self, snapshot):
        if self.shift is None:
            self.shift = datetime.now(UTC) - captured_at(snapshot)
        tables = SNAPSHOTS[snapshot]["tables"]
        with self.engine.begin() as connection:
            self.metadata.reflect(connection, only=list(tables), resolve_fks=False)
            for name, content in tables.items():
                table = self.metadata.tables[name]
                connection.execute(table.delete())
                if rows := [self._row(content["columns"], values) for values in content["rows"]]:
                    connection.execute(table.insert(), [self._fit(table, row) for row in rows])
        return self

    @staticmethod
    def _fit(table, row):
        """UUIDs have no dashes here, and required columns that the fixtures leave out get a filler."""
        fitted = {}
        for column in table.c:
            if column.name in row:
                value = row[column.name]
                is_uuid = value and getattr(column.type, "length", None) == 32 and column.name.endswith("id")
                fitted[column.name] = uuid.UUID(value).hex if is_uuid else value
                if isinstance(column.type, sa.JSON):
                    column.type.none_as_null = column.nullable
            elif not column.nullable and column.server_default is None:
                fitted[column.name] = uuid.uuid4().hex if isinstance(column.type, sa.String) else 0
        return fitted
