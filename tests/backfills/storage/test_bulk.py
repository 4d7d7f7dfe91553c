from datetime import UTC, datetime, timedelta, timezone

import pytest
from django.db import IntegrityError

from backfills.models import DagRun, Deployment
from backfills.storage import bulk
from backfills.storage.bulk import Among

pytestmark = pytest.mark.both_databases

FIELDS = ("dag", "run_id", "airflow_id", "run_after", "start_date", "was_scheduled")
AWKWARD = ["tab\there", "line\nbreak", "back\\slash \\N", "'; DROP TABLE x; --", '{"a", %s}', "NULL", "žluť 🙂", ""]
TIMES = [
    datetime(2026, 3, 1, tzinfo=UTC),
    datetime(2026, 3, 1, 1, 2, 3, 450, tzinfo=timezone(timedelta(hours=5, minutes=30))),
    datetime(1, 1, 2, tzinfo=UTC),
]


@pytest.fixture
def dag(db):
    return Deployment.objects.create(name="production").dags.create(name="orders")


def test_rows_read_the_same_through_the_orm_and_in_bulk(dag):
    rows = [(dag.pk, text, n, TIMES[n % 3], TIMES[1] if n % 2 else None, n > 3) for n, text in enumerate(AWKWARD)]

    bulk.insert(DagRun, FIELDS, rows)

    stored = DagRun.objects.order_by("pk")
    assert list(stored.values_list(*FIELDS)) == list(bulk.select(stored, *FIELDS)) == rows
    assert [stored.filter(run_after=at).count() for at in TIMES] == [3, 3, 2]
    assert {text: stored.get(Among("run_id", [text])).run_id for text in AWKWARD} == {text: text for text in AWKWARD}
    assert not stored.filter(Among("run_id", [])).exists()


def test_an_update_touches_only_its_rows(dag):
    first, second = (dag.runs.create(run_id=name, airflow_id=1, run_after=TIMES[0]) for name in "ab")

    bulk.update(DagRun, ("state", "end_date"), [("it's failed", TIMES[1], second.pk)])

    assert list(dag.runs.order_by("pk").values_list("pk", "state", "end_date")) == [
        (first.pk, "", None),
        (second.pk, "it's failed", TIMES[1]),
    ]


def test_constraints_hold(dag):
    with pytest.raises(IntegrityError):
        bulk.insert(DagRun, FIELDS, [(dag.pk, "twice", 1, TIMES[0], None, False)] * 2)
