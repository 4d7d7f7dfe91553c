"""The mirror tells the release loop, once, of a change to a run that had ended. That must not get lost."""

import pytest

from backfills.models import DagRun
from tests.support.fake_airflow import Crash, day
from tests.support.rig import outcomes

pytestmark = pytest.mark.both_databases


@pytest.fixture
def changed(fake):
    """A finished ordered backfill, whose one run the mirror has since seen fail."""
    backfill = fake.run_to(fake.launch(mode="ordered", to_date="2025-01-01"), "success")
    fake.turn()
    set_state(fake, "failed")
    return backfill


def set_state(fake, state):
    fake.airflow.end(fake.airflow.run_on(day(1)), state)
    DagRun.objects.update(state="running")  # In place of a log row, this makes the mirror look.
    fake.sync()


def test_a_worker_dies_while_looking(fake, changed):
    fake.airflow.fail("GET .*/dagRuns/", before=Crash())
    fake.work()
    assert outcomes(changed) == ["success"]

    fake.work()
    assert outcomes(changed) == ["failed"]
    assert not changed.runs.get().recheck_due


def test_the_run_changes_again_during_the_look(fake, changed):
    fake.airflow.fail("GET .*/dagRuns/", after=lambda: set_state(fake, "success"))
    fake.work()
    assert outcomes(changed) == ["failed"]

    fake.work()
    assert outcomes(changed) == ["success"]
