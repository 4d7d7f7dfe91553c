from pathlib import Path

import pytest

from tests.support.real_airflow import LiveLoops, real_airflow

# Each test starts by mirroring all that earlier ones left, so those that leave most come last, and those that
# mirror by the API come first.
FIRST = ("test_following", "test_work", "test_chosen_tasks", "test_teams")
LAST = ("test_timetables", "test_creating", "test_contract", "test_without_the_database")


def _needs_airflow(item):
    return item.path.is_relative_to(Path(__file__).parent) and "airflow" in item.fixturenames


def pytest_collection_modifyitems(items):
    live = [item for item in items if _needs_airflow(item)]
    for item in live:
        item.add_marker(pytest.mark.live)
    ranks = {name: rank for rank, name in enumerate(LAST, start=1)} | dict.fromkeys(FIRST, -1)
    in_order = iter(sorted(live, key=lambda item: ranks.get(item.path.stem, 0)))
    items[:] = [next(in_order) if _needs_airflow(item) else item for item in items]


@pytest.fixture(scope="package")
def airflow(tmp_path_factory, postgres):
    with real_airflow(tmp_path_factory.mktemp("airflow"), postgres) as running:
        yield running


@pytest.fixture(autouse=True)
def committing_database(transactional_db):
    """Leases are renewed from another thread. It also keeps these tests together, on one Airflow."""


@pytest.fixture(autouse=True)
def without_the_tasks_of_earlier_tests(request, settings, monkeypatch):
    """Their backfills have finished, so only a test that is about tasks has those read unasked."""
    if request.path.stem not in FIRST:
        settings.BACKFILLWATCH_TASK_RUNS = 0
        monkeypatch.setenv("BACKFILLWATCH_TASK_RUNS", "0")


@pytest.fixture
def loops(airflow):
    return LiveLoops(airflow)
