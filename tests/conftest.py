import os
from contextlib import ExitStack
from datetime import timedelta

import pytest
from django.core.cache import caches
from django.db import connections
from hypothesis import HealthCheck, settings

from dashboard.runtime import collecting
from scheduler.airflow.api.logins import login_for
from scheduler.leases import Lease
from tests.support.airflow_database import AirflowDatabase
from tests.support.alerting import post_office
from tests.support.fake_airflow import FakeAirflow, day
from tests.support.fake_pipeline import FakePipeline, PipelineRig, shop
from tests.support.fake_tasks import FakeWithTasks
from tests.support.mirroring import SharedMirrors, Watched
from tests.support.people import ApiClient, browser_of, make_user
from tests.support.product import Product
from tests.support.rig import Rig
from tests.support.servers import Postgres, redis_server

ON_POSTGRESQL = bool(os.environ.get("TEST_ON_POSTGRESQL"))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    collecting.tune()


@pytest.fixture(autouse=True)
def nothing_cached_by_earlier_tests():
    for cache in caches.all():
        cache.clear()
    login_for.cache_clear()


@pytest.fixture(autouse=True)
def no_renewals_inside_a_tests_transaction(monkeypatch):
    """The renewing thread cannot see the row, and on SQLite it would wait for the test's lock."""
    ours, keep_alive = connections["default"], Lease._keep_alive
    monkeypatch.setattr(Lease, "_keep_alive", lambda *arguments: ours.in_atomic_block or keep_alive(*arguments))


@pytest.fixture(autouse=True)
def backfills_numbered_from_one(request):
    """As on SQLite. PostgreSQL's sequences are not rolled back with a test."""
    uses_db = "db" in request.fixturenames or request.node.get_closest_marker("django_db")
    if ON_POSTGRESQL and uses_db and request.node.get_closest_marker("both_databases"):
        request.getfixturevalue("_django_db_helper")
        with connections["default"].cursor() as cursor:
            cursor.execute("SELECT setval(pg_get_serial_sequence('backfills_backfill', 'id'), 1, false)")


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def redis_url():
    with redis_server() as url:
        yield url


@pytest.fixture(scope="session")
def django_db_modify_db_settings(request):
    if ON_POSTGRESQL:
        from django.conf import settings

        settings.DATABASES["default"]["PORT"] = request.getfixturevalue("postgres").port


@pytest.fixture
def airflow_db(request, tmp_path_factory):
    """An empty database to load a snapshot of a real Airflow's into. PostgreSQL under `make test-all`."""
    if ON_POSTGRESQL:
        return AirflowDatabase(request.getfixturevalue("postgres").new_database())
    # At one address for all tests, whose reader so compiles its statements only once.
    path = tmp_path_factory.getbasetemp() / "airflow.db"
    path.unlink(missing_ok=True)
    return AirflowDatabase(f"sqlite:///{path}")


@pytest.fixture(scope="session")
def shared_mirrors():
    return SharedMirrors()


@pytest.fixture
def watch(db, airflow_db):
    """A function that loads a snapshot into `airflow_db`, connects it as "production", and mirrors it."""

    def start(snapshot):
        watched = Watched(airflow_db.load(snapshot))
        watched.sync()
        return watched

    return start


@pytest.fixture
def restore(watch, airflow_db, shared_mirrors):
    """A quicker `watch`, for a test's first step: it restores the rows of an earlier mirror, and that one's clock."""
    with ExitStack() as stack:
        # PostgreSQL has a clock of its own, which cannot be put back.
        yield watch if ON_POSTGRESQL else lambda name: stack.enter_context(shared_mirrors.restore(airflow_db, name))


@pytest.fixture
def fake(db, airflow_db, monkeypatch):
    """A connected stand-in for Airflow, with one daily DAG named orders."""
    return Rig(FakeAirflow().install(monkeypatch), airflow_db)


@pytest.fixture
def with_tasks(db, airflow_db, monkeypatch):
    """A function that connects a stand-in whose DAG has tasks, and a successful run on each of the first days."""

    def connect(*graph, days=3, by_api=False, version="3.3.2", dag=(), **options):
        airflow = FakeWithTasks(*graph, **options).install(monkeypatch)
        airflow.version = version
        airflow.dag.update(dag)
        for number in range(1, days + 1):
            airflow.add_run(day(number))
        return Rig(airflow, airflow_db, by_api=by_api)

    return connect


@pytest.fixture
def partly_notified(with_tasks):
    """`notify` has succeeded on two days. On the third, the run failed before it."""
    rig = with_tasks(days=2)
    rig.airflow.add_run(day(3), "failed", tasks={"load": "failed", "notify": "upstream_failed"})
    rig.sync()
    return rig


@pytest.fixture
def pipeline(db, airflow_db, monkeypatch):
    """A function that connects a stand-in with several DAGs, which its argument adds."""

    def connect(build=shop, *, by_api=False):
        airflow = FakePipeline().install(monkeypatch)
        monkeypatch.setattr("scheduler.airflow.api.reader.CUT_MARGIN", timedelta())
        build(airflow)
        return PipelineRig(airflow, airflow_db, by_api=by_api)

    return connect


@pytest.fixture
def client_as(db):
    """A browser in which a user of that role, and of that name, is signed in."""
    return lambda role: browser_of(make_user(role))


@pytest.fixture
def api(db):
    """The JSON API, with an operator's token."""
    return ApiClient(make_user("operator"))


@pytest.fixture
def product(tmp_path):
    """The installed command, with a data folder of its own."""
    with Product(tmp_path) as installed:
        yield installed


@pytest.fixture
def post(db):
    """A mail server on loopback, to which mail is sent."""
    with post_office() as office:
        yield office
