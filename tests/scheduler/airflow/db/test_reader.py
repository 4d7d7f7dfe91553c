import os
import signal
import socket
import sys
from contextlib import suppress

import psycopg
import pytest
import sqlalchemy as sa

from dashboard.demo.local_airflow import free_port
from scheduler.airflow.db.address import DatabaseAddress
from scheduler.airflow.db.causes import DatabaseUnreadable
from scheduler.airflow.db.reader import open_database
from tests.support.airflow_database import AirflowDatabase
from tests.support.grants import SNAPSHOT, check_that_they_suffice, documented_grants
from tests.support.reading import failure_of, release_of
from tests.support.servers import pgbouncer

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"


def test_releases_are_told_apart_by_their_columns(airflow_db):
    assert release_of(airflow_db.load("af321_1_healthy").url) == "3.2"
    airflow_db.sql("ALTER TABLE backfill_dag_run DROP COLUMN partition_key")
    assert release_of(airflow_db.url) == "3.1"
    assert release_of(airflow_db.load("af332_1_healthy").url) == "3.3"
    airflow_db.downgrade_to_3_0()
    assert release_of(airflow_db.url) == "3.0"


def test_the_connection_cannot_write(airflow_db):
    airflow_db.load("af332_1_healthy")

    with suppress(DatabaseUnreadable), open_database(DatabaseAddress(airflow_db.url)) as database:
        database._connection.exec_driver_sql("DELETE FROM backfill")
        database._connection.commit()
    assert len(airflow_db.rows("backfill")) == 22


def test_a_slow_statement_is_stopped(airflow_db):
    airflow_db.load("af332_1_healthy")
    assert "took more than 1 s" in failure_of(airflow_db.url, ENDLESS, timeout=1)


def test_a_database_that_is_not_airflows(airflow_db):
    airflow_db.sql("CREATE TABLE customers (id integer)")
    assert "not an Airflow database" in failure_of(airflow_db.url)


def test_airflow_2(airflow_db):
    airflow_db.sql("CREATE TABLE dag_run (id integer, execution_date timestamp)")
    assert "Airflow 2" in failure_of(airflow_db.url)


def test_a_missing_table_is_named(airflow_db):
    airflow_db.load("af332_1_healthy").sql("DROP TABLE log")
    assert "has no table log" in failure_of(airflow_db.url)


def test_a_missing_sqlite_file_is_not_created(tmp_path):
    assert "does not exist" in failure_of(f"sqlite:///{tmp_path}/airflow.db")
    assert list(tmp_path.iterdir()) == []


def test_a_file_that_is_not_sqlite(tmp_path):
    (tmp_path / "airflow.cfg").write_text("[core]\n" * 100)
    assert "is not a SQLite database" in failure_of(f"sqlite:///{tmp_path}/airflow.cfg")


@pytest.mark.parametrize("backend", ["postgresql", "mysql"])
def test_a_closed_port(backend):
    assert "the connection was refused" in failure_of(f"{backend}://u:hunter2@127.0.0.1:{free_port()}/airflow")


@pytest.mark.parametrize("backend", ["postgresql", "mysql"])
def test_a_server_that_never_answers(backend):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"{backend}://u:hunter2@127.0.0.1:{silent.getsockname()[1]}/airflow?connect_timeout=2"
        assert "did not answer in time" in failure_of(url)


def test_mysql_without_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymysql", None)
    assert "'.[mysql]'" in failure_of(f"mysql://u:hunter2@127.0.0.1:{free_port()}/no_extra")


def test_a_missing_certificate_authority(tmp_path):
    assert "Cannot load" in failure_of(f"mysql://u:hunter2@127.0.0.1:{free_port()}/airflow?ssl_ca={tmp_path}/ca.pem")


def test_log_rows_with_unexpected_bodies_are_read_or_passed_over(airflow_db):
    airflow_db.load("af332_6_natural_two_schedulers")
    bodies = {
        "cancel_backfill": '{"backfill_id": "99999999999999999999999"}',
        "pause_backfill": "not JSON",
        "patch_dag_run": '{"state": ["success"]}',
        "clear_dag_run": '{"dry_run": true}',
        "state mismatch": None,
    }
    first = min(airflow_db.log(event, extra=body) for event, body in bodies.items())

    with open_database(DatabaseAddress(airflow_db.url)) as database, database.snapshot() as airflow:
        events, _ = airflow.events(first - 1, 10)

    assert [(e.kind, e.airflow_backfill_id) for e in events] == [
        ("cancelled", None),
        ("paused", None),
        ("mismatch", None),
    ]


@pytest.mark.servers
class TestOnPostgreSQL:
    @pytest.fixture
    def loaded(self, postgres):
        database = AirflowDatabase(postgres.new_database()).load("af332_1_healthy")
        user = f"reader_{database.engine.url.database}"
        database.sql(f"CREATE USER {user} PASSWORD 'hunter2'")
        return database, user, database.url.replace("postgres@", f"{user}:hunter2@")

    def test_a_wrong_password(self, loaded):
        assert "Wrong password" in failure_of(loaded[2].replace("hunter2", "hunter2x"))

    def test_an_unknown_database(self, loaded):
        assert "does not exist" in failure_of(f"{loaded[2]}x")

    def test_missing_grants_are_named_and_those_suffice(self, loaded):
        database, user, url = loaded
        database.sql(f"GRANT SELECT ON backfill, backfill_dag_run, dag, dag_run, task_instance TO {user}")
        assert failure_of(url) == "Missing grant: this user needs SELECT on task_instance_history, log."

        database.sql(f"GRANT SELECT ON task_instance_history, log TO {user}")
        with open_database(DatabaseAddress(url)) as opened, opened.snapshot() as airflow:
            assert (opened.release, airflow.definition("orders_sync")) == ("3.3", None)

    @pytest.mark.parametrize("optional", [False, True])
    def test_the_documented_grants_suffice(self, db, postgres, optional):
        database = AirflowDatabase(postgres.new_database()).load(SNAPSHOT)
        user = f"reader_{database.engine.url.database}"
        database.set_revision("d2f4e1b3c5a7")
        database.sql("CREATE TABLE task_instance_note (ti_id text, content text)")
        database.sql(*documented_grants("PostgreSQL", user, optional=optional))

        check_that_they_suffice(database, database.url.replace("postgres@", f"{user}:hunter2@"), optional=optional)

    def test_tables_in_a_schema_of_their_own(self, loaded):
        database = loaded[0]
        database.sql("ALTER SCHEMA public RENAME TO airflow")

        assert "are in schema airflow" in failure_of(database.url)
        assert release_of(f"{database.url}?options=-csearch_path%3Dairflow") == "3.3"

    def test_they_are_found_behind_pgbouncer_and_its_next_client_is_left_as_it_was(self, loaded, postgres):
        loaded[0].sql("ALTER SCHEMA public RENAME TO airflow")
        with pgbouncer(postgres) as port:
            url = loaded[0].url.replace(f":{postgres.port}/", f":{port}/")
            with pytest.raises(psycopg.OperationalError, match="unsupported startup parameter"):
                psycopg.connect(f"{url}?options=-csearch_path%3Dairflow")

            for option in ("-csearch_path%3Dairflow", "-c%20search_path=utils,airflow", "--search_path=airflow"):
                assert release_of(f"{url}?options={option}") == "3.3"
            assert "are in schema airflow" in failure_of(url)

    @pytest.mark.parametrize(
        "option",
        [
            "prepare_threshold=0",
            "prepared_statement_cache_size=0",
            "options=-cjit=off",
            "direct_tls=false&keepalives=1",
        ],
    )
    def test_options_of_airflows_own_drivers(self, loaded, option):
        assert release_of(f"{loaded[0].url}?{option}") == "3.3"

    def test_several_hosts_are_tried_and_a_misspelt_tls_option_is_refused(self, loaded, postgres):
        url = loaded[0].url.replace(f"127.0.0.1:{postgres.port}", "")
        hosts = f"host=127.0.0.1:{free_port()}&host=127.0.0.1:{postgres.port}&target_session_attrs=any"
        assert release_of(f"{url}?{hosts}") == "3.3"
        assert DatabaseAddress(f"{url}?{hosts}").server.endswith(f", 127.0.0.1:{postgres.port}")
        assert "sslmod" in failure_of(f"{loaded[0].url}?sslmod=require")

    def test_a_snapshot_does_not_see_later_commits(self, loaded):
        with open_database(DatabaseAddress(loaded[0].url)) as database, database.snapshot() as airflow:
            before = airflow.backfills()
            loaded[0].sql("DELETE FROM backfill")
            assert airflow.backfills() == before != []

    def test_a_frozen_server_is_given_up_on(self, loaded):
        address = DatabaseAddress(loaded[0].url)
        with pytest.raises(DatabaseUnreadable, match="not answer"), open_database(address, 0.5) as database:
            backend = database._connection.scalar(sa.text("SELECT pg_backend_pid()"))
            os.kill(backend, signal.SIGSTOP)
            try:
                database._connection.exec_driver_sql("SELECT 1")
            finally:
                os.kill(backend, signal.SIGCONT)
