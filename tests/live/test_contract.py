import pytest

from tests.support.contract import Contract, ContractOfTasks


class TestAirflowKeepsTheContract(Contract):
    @pytest.fixture
    def client(self, airflow):
        return airflow.client

    @pytest.fixture
    def dag_id(self):
        return "contract"


class TestAirflowKeepsTheContractOfTasks(ContractOfTasks):
    @pytest.fixture
    def client(self, airflow):
        return airflow.client

    @pytest.fixture
    def dag_id(self):
        return "contract_of_tasks"
