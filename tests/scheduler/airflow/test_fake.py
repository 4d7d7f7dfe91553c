import pytest

from scheduler.airflow.client import Client
from scheduler.airflow.rest import Api
from tests.support.contract import Contract
from tests.support.fake_airflow import URL, FakeAirflow


class TestTheFakeKeepsTheContract(Contract):
    @pytest.fixture
    def client(self, monkeypatch):
        FakeAirflow().install(monkeypatch).dag["is_paused"] = True
        return Client(Api(URL, username="admin", password="password"))

    @pytest.fixture
    def dag_id(self):
        return "orders"
