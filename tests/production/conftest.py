import pytest

from tests.support.production_airflow import production_airflow
from tests.support.real_airflow import LiveLoops


@pytest.fixture(scope="package")
def airflow(tmp_path_factory, postgres):
    with production_airflow(tmp_path_factory.mktemp("production"), postgres) as running:
        yield running


@pytest.fixture(autouse=True)
def committing_database(transactional_db):
    """Leases are renewed from another thread."""


@pytest.fixture
def watchers(airflow):
    """The one Airflow as two deployments, named for the way in which each is read."""
    return [LiveLoops(airflow, way, by_api=way == "api") for way in ("database", "api")]
