from datetime import timedelta

import pytest
from django.db import OperationalError
from django.db.models import QuerySet
from django.utils import timezone

from backfills.models import Action, Deployment, Plan
from scheduler import leases, planner
from scheduler.loops.mirror.cycle import MirrorCycle
from scheduler.loops.release.releaser import Releaser
from tests.support.waiting import wait_for

pytestmark = pytest.mark.both_databases


@pytest.fixture
def pk(db):
    return Deployment.objects.create(name="production").pk


def claim(pk):
    return leases.claim(Deployment.objects.all(), pk)


def test_only_one_holds_it_at_a_time(pk):
    with claim(pk) as first, claim(pk) as second:
        assert first and second is None
    with claim(pk) as third:
        assert third


def test_a_holder_that_lost_its_lease_cannot_commit(pk):
    with claim(pk) as slow:
        Deployment.objects.update(leased_until=timezone.now() - timedelta(seconds=1))
        with claim(pk) as successor:
            with pytest.raises(leases.LeaseLost), slow.transaction():
                Deployment.objects.update(error="written by the slow one")
            successor.update(airflow_version="3.3")

    assert Deployment.objects.values_list("error", "airflow_version").get() == ("", "3.3")


def break_off(monkeypatch, owner, name, times=1):
    """Returns the failures that are still to come."""
    original, left = getattr(owner, name), [OperationalError("the connection is lost")] * times

    def broken(*arguments, **options):
        if left:
            raise left.pop()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, broken)
    return left


@pytest.mark.django_db(transaction=True)
def test_renewing_goes_on_after_a_database_error(pk, monkeypatch):
    monkeypatch.setattr(leases, "TERM", timedelta(seconds=0.2))
    with claim(pk):
        left = break_off(monkeypatch, QuerySet, "update", times=2)
        wait_for("two renewals to fail", lambda: not left)
        failed_at = timezone.now()
        wait_for("a renewal", Deployment.objects.filter(leased_until__gt=failed_at + leases.TERM).exists)


@pytest.mark.django_db(transaction=True)
def test_an_outcome_and_the_end_of_a_lease_wait_for_the_database(pk, monkeypatch):
    with claim(pk) as lease:
        break_off(monkeypatch, QuerySet, "update")
        lease.update(airflow_version="3.3")
        break_off(monkeypatch, QuerySet, "update")

    assert Deployment.objects.values_list("airflow_version", "leased_until").get() == ("3.3", None)


def test_no_loop_stores_an_error_of_our_database_as_its_outcome(fake, monkeypatch):
    def interrupt(owner, name, step):
        break_off(monkeypatch, owner, name)
        with pytest.raises(OperationalError):
            step()

    interrupt(MirrorCycle, "run", fake.sync)
    assert Deployment.objects.get().error == ""

    interrupt(planner, "draft", fake.plan)
    assert Plan.objects.get().state == "building"

    action = fake.request_launch(mode="ordered")
    interrupt(planner, "draft", fake.work)
    assert Action.objects.get().state == "working"

    backfill = fake.finish(action).backfill
    interrupt(Releaser, "advance", fake.work)
    backfill.refresh_from_db()
    assert backfill.release_error == ""
    fake.run_to(backfill, "success")
