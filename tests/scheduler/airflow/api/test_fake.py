import pytest

from scheduler.airflow.api.client import Client
from scheduler.airflow.api.rest import Api
from tests.support.contract import Contract, ContractOfTasks
from tests.support.fake_airflow import URL, FakeAirflow
from tests.support.fake_tasks import AROUND, CLUSTER, FakeWithTasks


class TestTheFakeKeepsTheContract(Contract):
    @pytest.fixture(params=["3.3.2", "3.4.0"])
    def client(self, request, monkeypatch):
        airflow = FakeAirflow().install(monkeypatch)
        airflow.version, airflow.dag["is_paused"] = request.param, True
        return Client(Api(URL, username="admin", password="password"))

    @pytest.fixture
    def dag_id(self):
        return "orders"


class TestTheFakeKeepsTheContractOfTasks(ContractOfTasks):
    @pytest.fixture(params=["3.0.6", "3.1.8", "3.2.1", "3.3.2"])
    def client(self, request, monkeypatch):
        airflow = FakeWithTasks(CLUSTER, **AROUND).install(monkeypatch)
        airflow.version = request.param
        return Client(Api(URL, username="admin", password="password"))

    @pytest.fixture
    def dag_id(self):
        return "orders"
