import pytest

from tests.benchmarks.generated_airflow import empty_airflow
from tests.support.product import Product


@pytest.fixture(scope="package")
def empty(postgres, tmp_path_factory):
    return empty_airflow(postgres, tmp_path_factory.mktemp("airflow"))


@pytest.fixture(scope="package")
def hundred_thousand(empty):
    return empty.copy().add("history_0", 100_000).settle()


@pytest.fixture(scope="package")
def under_way(empty):
    return empty.copy().add("large", 100_000, done=50_000).add("medium", 10_000, done=5000).settle()


@pytest.fixture(params=["SQLite", "PostgreSQL"])
def watching(request, postgres, tmp_path):
    """Connects an Airflow to a new installation."""
    print(f"\nOur database: {request.param}")

    def connect(airflow):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        product = Product(folder)
        if request.param == "PostgreSQL":
            product.env["DATABASE_URL"] = postgres.new_database()
        product.succeed("connect", "production", "--database", airflow.url)
        return product

    return connect
