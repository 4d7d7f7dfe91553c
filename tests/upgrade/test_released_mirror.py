"""The released names that `Source` has replaced still do their work."""

from datetime import timedelta

import pytest

from backfills.models import Backfill, Deployment
from scheduler import access, leases
from scheduler.airflow.api import reader
from scheduler.airflow.api.client import CreateBackfill
from scheduler.loops.mirror import cycle
from scheduler.loops.mirror.api_memory import StoredMemory
from scheduler.loops.mirror.cursor import Cursor
from tests.support.fake_airflow import FakeAirflow, day
from tests.support.rig import Rig

pytestmark = pytest.mark.filterwarnings("ignore:.* is now :DeprecationWarning")


@pytest.mark.parametrize("by_api", [False, True])
def test_a_look_and_a_cycle_take_a_bare_reader(db, airflow_db, monkeypatch, by_api):
    from scheduler.loops.mirror.api_look import ApiLook
    from scheduler.loops.mirror.look import Look

    monkeypatch.setattr(reader, "CUT_MARGIN", timedelta())
    rig = Rig(FakeAirflow().install(monkeypatch), airflow_db, by_api=by_api)
    made = rig.airflow.create_backfill(CreateBackfill("orders", day(1), day(3), "none").body())
    rig.airflow.publish(airflow_db)
    deployment = Deployment.objects.get()

    with access.reader_of(deployment, StoredMemory(deployment)) as database:
        with database.snapshot() as airflow:
            look = (ApiLook if by_api else Look)(deployment, airflow, Cursor(), survey=True)
        with leases.claim(Deployment.objects.all(), deployment.pk) as lease:
            cycle.Cycle(deployment, lease, database=database, hurry=True).run(survey=True)

    assert [each.airflow_id for each in look.backfills] == [made.id]
    assert Backfill.objects.get().runs.count() == 3
