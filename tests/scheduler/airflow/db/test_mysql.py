"""A real MySQL, whose tables a real Airflow made."""

import itertools
import signal
from datetime import UTC, datetime, timedelta

import pytest

from scheduler.airflow.db.address import DatabaseAddress
from scheduler.airflow.db.causes import DatabaseUnreadable
from scheduler.airflow.db.reader import Snapshot, open_database
from scheduler.airflow.db.wait_evidence import DatabaseWaitEvidence
from tests.support.airflow_database import AirflowDatabase, MigratedMySQL, captured_at, expected_findings
from tests.support.answers import every_answer
from tests.support.grants import SNAPSHOT, check_that_they_suffice, documented_grants
from tests.support.mirroring import Watched, comparable
from tests.support.mysql_airflow import migrate
from tests.support.reading import failure_of, release_of
from tests.support.servers import MySQL

# Live tests run in one process, so Airflow migrates once and not once for each worker.
pytestmark = [pytest.mark.servers, pytest.mark.live]
USERS = (f"reader_{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def mysql(tmp_path_factory):
    with MySQL() as server:
        server.sql("CREATE DATABASE airflow CHARACTER SET utf8mb4 COLLATE utf8mb4_unicode_ci")
        migrate(f"{server.url}/airflow", tmp_path_factory.mktemp("airflow"))
        yield server


@pytest.fixture(scope="module")
def migrated(mysql):
    return MigratedMySQL(f"{mysql.url}/airflow")


@pytest.fixture
def airflow(migrated):
    migrated.shift = None
    return migrated.load(SNAPSHOT)


def reader(airflow, *, optional=False):
    user = next(USERS)
    airflow.sql(*documented_grants("MySQL", user, optional=optional))
    return user, airflow.url.replace("mysql://root@", f"mysql+mysqldb://{user}:hunter2@")


def test_every_query_answers_as_on_postgresql(airflow, postgres):
    other = AirflowDatabase(postgres.new_database())
    other.shift = airflow.shift
    now = captured_at(SNAPSHOT) + airflow.shift
    for database in (airflow, other.load(SNAPSHOT)):
        database.update("dag", {"dag_id": "clicks_export"}, has_import_errors=True)
        database.insert("import_error", filename="clicks_export.py", bundle_name="dags-folder", stacktrace="a\nb é")
        database.update("backfill", {"id": 1}, dag_run_conf={"region": "eu"}, is_paused=None)
        database.update_run(1, 1, clear_number=1, conf={"region": "us"})
        database.update_run(1, 2, partition_key="eu|2025")
        database.update_run(2, 1, backfill_id=None, state="queued")
        database.update_run(2, 2, backfill_id=None, state="running", last_scheduling_decision=now)
        database.log("Cancel_Backfill", dttm=now)

    ours, theirs = every_answer(airflow.url, now), every_answer(other.url, now)

    methods = {name for reads in (Snapshot, DatabaseWaitEvidence) for name in vars(reads) if not name.startswith("_")}
    assert set(ours) == methods - {"now", "clock", "wait_evidence", "expect", "surroundings", "machinery"}
    for name in ours:
        assert ours[name] == theirs[name], name
    assert ours["import_error"]["clicks_export"] == "b é"


def test_the_mirror_follows_it(db, airflow):
    watched = Watched(airflow.load("af332_1_healthy"))
    for stage in ("af332_2_open", "af332_5_part_repaired"):
        airflow.load(stage)
        watched.sync()
        assert comparable(watched.findings()) == comparable(expected_findings(stage))
    assert watched.deployment.airflow_version == "3.3"
    assert watched.outcomes("cancel") == ["success"] * 3 + ["cancelled"] * 6


@pytest.mark.parametrize("optional", [False, True])
def test_the_documented_grants_suffice(db, airflow, optional):
    check_that_they_suffice(airflow, reader(airflow, optional=optional)[1], optional=optional)


def test_tables_and_columns_that_mysql_hides_are_named_as_missing_grants(airflow):
    user, url = reader(airflow)
    airflow.sql(f"REVOKE SELECT ON dag_run FROM {user}", f"REVOKE SELECT ON log FROM {user}")
    assert failure_of(url) == "Missing grant: this user needs SELECT on dag_run, log."

    airflow.sql(f"GRANT SELECT (id) ON dag_run TO {user}", f"GRANT INSERT ON log TO {user}")
    assert failure_of(url) == "Missing grant: this user needs SELECT on dag_run, log."

    airflow.sql(f"REVOKE ALL, GRANT OPTION FROM {user}")
    assert "Missing grant, or no such database" in failure_of(url)


def test_grants_may_come_through_a_role(airflow):
    role, url = reader(airflow, optional=True)
    airflow.sql(f"CREATE USER member IDENTIFIED BY 'hunter2' DEFAULT ROLE {role}")

    with open_database(DatabaseAddress(url.replace(role, "member"))) as database, database.snapshot() as snapshot:
        assert snapshot.definition("orders_sync").timetable


def test_causes_are_named(mysql, airflow):
    user, url = reader(airflow)
    mysql.sql("CREATE DATABASE shop")

    assert "Wrong password" in failure_of(url.replace("hunter2", "hunter2é€"))
    assert "does not exist" in failure_of(f"{airflow.url}x")
    assert "not an Airflow database" in failure_of(f"{mysql.url}/shop")
    assert failure_of(url, "SELECT * FROM job") == "Missing grant: this user needs SELECT on job."
    airflow.sql(f"ALTER USER {user} ACCOUNT LOCK")
    assert "not permitted to log in" in failure_of(url)


def test_tls_is_as_the_address_asks(mysql, airflow):
    user, url = reader(airflow)
    airflow.sql(f"ALTER USER {user} REQUIRE SSL")
    authority = f"ssl_ca={mysql.folder}/data/ca.pem"

    assert [release_of(url + options) for options in ("", "?ssl_mode=REQUIRED", f"?{authority}")] == ["3.3"] * 3
    assert "not trusted" in failure_of(f"{url}?ssl_mode=VERIFY_CA")
    assert "not trusted" in failure_of(f"{url}?ssl_mode=VERIFY_IDENTITY&{authority}")
    assert "Wrong password" in failure_of(f"{url}?ssl_mode=DISABLED")


def test_even_root_cannot_write(airflow):
    assert "READ ONLY" in failure_of(airflow.url, "DELETE FROM backfill")
    assert "READ ONLY" in failure_of(airflow.url, "DROP TABLE job")


def test_a_snapshot_is_of_the_moment_it_began(airflow):
    with open_database(DatabaseAddress(airflow.url)) as database:
        with database.snapshot() as snapshot:
            airflow.sql("DELETE FROM backfill")
            assert len(snapshot.backfills()) == 37
        with database.snapshot() as snapshot:
            assert snapshot.backfills() == []


def test_times_are_utc_whatever_the_servers_zone(mysql, airflow):
    mysql.sql("UPDATE airflow.log SET dttm = '2025-01-01 05:30:00.25' WHERE id = 1")  # In the server's +05:30.
    midnight = datetime(2025, 1, 1, tzinfo=UTC)

    with open_database(DatabaseAddress(airflow.url)) as database, database.snapshot() as snapshot:
        assert datetime.now(UTC) <= snapshot.now() <= datetime.now(UTC)
        assert snapshot.log_time(1) == midnight + timedelta(seconds=0.25)
        assert [snapshot.last_log_id_before(midnight + timedelta(seconds=n)) for n in (0, 1)] == [0, 1]


def test_a_definition_larger_than_the_sort_buffer(airflow):
    (stored,) = airflow.rows("serialized_dag", dag_id="orders_sync")
    airflow.update("serialized_dag", {"id": stored.id}, data=stored.data | {"padding": "x" * 2_000_000})

    with open_database(DatabaseAddress(airflow.url)) as database, database.snapshot() as snapshot:
        assert snapshot.definition("orders_sync").timetable


def test_a_name_that_airflows_id_columns_cannot_hold_matches_nothing(airflow):
    run = airflow.run_at(1, 1)

    with open_database(DatabaseAddress(airflow.url)) as database, database.snapshot() as snapshot:
        assert len(snapshot.runs(run.dag_id, [run.run_id, "🙂", "other"])) == 1
        assert snapshot.runs(run.dag_id, ["🙂"]) == snapshot.dags(["🙂"]) == []
        assert snapshot.definition("🙂") is None


def test_a_slow_statement_is_stopped(airflow):
    endless = "SELECT sum(a.id * b.id * c.id * d.id) FROM dag_run a, dag_run b, dag_run c, dag_run d"
    assert "took more than 1 s" in failure_of(airflow.url, endless, timeout=1)


def test_a_frozen_server_is_given_up_on(mysql):
    address = DatabaseAddress(f"{mysql.url}/airflow?connect_timeout=60")
    began = datetime.now(UTC)
    with pytest.raises(DatabaseUnreadable, match="not answer"), open_database(address, 1) as database:
        mysql.process.send_signal(signal.SIGSTOP)
        try:
            database._connection.exec_driver_sql("DO SLEEP(30)")
        finally:
            mysql.process.send_signal(signal.SIGCONT)
    assert datetime.now(UTC) - began < timedelta(seconds=25)
