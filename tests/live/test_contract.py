import pytest

from tests.support.contract import Contract


class TestAirflowKeepsTheContract(Contract):
    @pytest.fixture
    def client(self, airflow):
        return airflow.client

    @pytest.fixture
    def dag_id(self):
        return "contract"
