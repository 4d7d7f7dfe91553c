"""Data that has not been read is never called blocked."""

from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from backfills.models import Backfill, Dag, Deployment
from scheduler import leases
from scheduler.access import database_of
from scheduler.loops.mirror.waits import explain_waits
from tests.support.fake_airflow import day


@pytest.fixture
def quiet(fake):
    """A backfill whose runs have been queued for a minute, beside a living scheduler."""
    fake.failing = None
    with time_machine.travel(timezone.now() - timedelta(minutes=1)):
        backfill = fake.launch()
    fake.database.insert("job", job_type="SchedulerJob", state="running", latest_heartbeat=timezone.now())
    return backfill


def wait_of(fake, backfill):
    """After only the last part of a cycle."""
    fake.airflow.publish(fake.database)
    with leases.claim(Deployment.objects.all(), fake.deployment.pk) as lease, database_of(fake.deployment) as database:
        explain_waits(fake.deployment, lease, database)
    return Backfill.objects.get(pk=backfill.pk).wait


def test_with_everything_read_and_no_cause_it_is_blocked(fake, quiet):
    assert wait_of(fake, quiet)[::3] == ("unknown", True)


def test_a_start_that_the_mirror_has_not_taken_in(fake, quiet):
    fake.airflow.start(fake.airflow.run_on(day(1)))
    assert wait_of(fake, quiet)[::3] == ("reading", False)


def test_a_read_that_is_due(fake, quiet):
    Backfill.objects.all().ask_for_read()
    assert wait_of(fake, quiet)[::3] == ("reading", False)


def test_a_dag_that_has_only_been_named_is_not_stale(fake, quiet):
    Dag.objects.update(is_stale=True, max_active_runs=None)
    assert wait_of(fake, quiet).cause != "dag_stale"
