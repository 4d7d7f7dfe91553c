import pytest

from scheduler.airflow.api.client import Client
from scheduler.airflow.api.rest import Api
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
