from datetime import timedelta

import pytest
from django.utils import timezone

from backfills.models import Deployment
from scheduler import leases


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
