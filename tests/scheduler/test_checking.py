from datetime import timedelta

import pytest

from scheduler.airflow.db.address import DatabaseAddress
from scheduler.airflow.db.reader import open_database
from scheduler.checking import check
from tests.support.airflow_database import SNAPSHOTS, captured_at, expected_findings
from tests.support.mirroring import comparable


def findings_in(airflow_db, now=None):
    with open_database(DatabaseAddress(airflow_db.url)) as database:
        return check(database, history=timedelta(days=30), now=now)


@pytest.mark.parametrize("snapshot", SNAPSHOTS)
def test_no_miss_and_no_false_alarm_in_real_databases(airflow_db, snapshot):
    airflow_db.load(snapshot, as_of_now=False)
    assert comparable(findings_in(airflow_db, captured_at(snapshot))) == comparable(expected_findings(snapshot))


def test_airflow_3_0_gives_the_same_findings_with_deferrals_inferred(airflow_db):
    airflow_db.load("af332_2_open").downgrade_to_3_0()
    expected = [
        finding | {"after_deferral": None} if finding.get("after_deferral") else finding
        for finding in expected_findings("af332_2_open")
    ]
    assert comparable(findings_in(airflow_db)) == comparable(expected)
