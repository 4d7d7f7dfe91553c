import pytest

from scheduler.airflow.db.address import DatabaseAddress
from scheduler.airflow.db.causes import DatabaseUnreadable
from scheduler.airflow.db.reader import open_database


def release_of(url):
    with open_database(DatabaseAddress(url)) as database:
        return database.release


def failure_of(url, statement="SELECT 1", timeout=5):
    with (
        pytest.raises(DatabaseUnreadable) as raised,
        open_database(DatabaseAddress(url), timeout) as database,
    ):
        database._connection.exec_driver_sql(statement).all()
    assert "hunter2" not in str(raised.value)
    return str(raised.value)
