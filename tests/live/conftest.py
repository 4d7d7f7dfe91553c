import pytest

from tests.support.real_airflow import LiveLoops, real_airflow


def pytest_collection_modifyitems(items):
    for item in items:
        if "airflow" in item.fixturenames:
            item.add_marker(pytest.mark.live)


@pytest.fixture(scope="package")
def airflow(tmp_path_factory, postgres):
    with real_airflow(tmp_path_factory.mktemp("airflow"), postgres) as running:
        yield running


@pytest.fixture(autouse=True)
def committing_database(transactional_db):
    """Leases are renewed from another thread. It also keeps these tests together, on one Airflow."""


@pytest.fixture
def loops(airflow):
    return LiveLoops(airflow)
