from datetime import timedelta

import pytest

from tests.support.airflow_database import AirflowDatabase
from tests.support.fake_scheduler import FakeScheduler
from tests.support.rig import Rig


@pytest.fixture(params=["database", "api"])
def connect(request, db, tmp_path, monkeypatch):
    """A function that connects the stand-in, once its argument has prepared that."""

    def connect(prepare=lambda airflow: None):
        monkeypatch.setattr("scheduler.airflow.api.reader.CUT_MARGIN", timedelta())
        monkeypatch.setattr("scheduler.loops.mirror.api_changes.SWEEP_A_DAG_EVERY_SECONDS", 0)
        monkeypatch.setattr("scheduler.loops.mirror.api_changes.ALL_DAGS_EVERY_SECONDS", 0)
        airflow = FakeScheduler().install(monkeypatch)
        prepare(airflow)
        # Always SQLite, whose clock these tests can move.
        return Rig(airflow, AirflowDatabase(f"sqlite:///{tmp_path / 'airflow.db'}"), by_api=request.param == "api")

    return connect
