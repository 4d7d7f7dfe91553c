"""Where the API says least, it still gives the ordinals, outcomes and findings that the database gives."""

import subprocess
from contextlib import suppress

import pytest
from django.utils import timezone

from backfills.models import DagRun, Deployment
from scheduler.airflow.api.rest import ApiError
from scheduler.loops import mirror
from tests.support.real_airflow import LiveLoops
from tests.support.waiting import wait_for


class Both:
    def __init__(self, airflow, by_database):
        self.airflow, self.client, self.by_database = airflow, airflow.client, by_database
        wait_for("the DAGs", lambda: self.client.dag("inferred_beat"), 120)
        self.by_api = LiveLoops(airflow, "watching", by_api=True)

    def create(self, dag_id, first, last, reprocess="none"):
        body = {"dag_id": dag_id, "from_date": f"2025-{first}", "to_date": f"2025-{last}", "dag_run_conf": {}}
        return self.client.api.call("POST", "/backfills", json=body | {"reprocess_behavior": reprocess})["id"]

    def backfill(self, *requests):
        numbers = [self.create(*request) for request in requests]
        wait_for("their closing", lambda: all(self.client.backfill(each).is_closed for each in numbers), 180)

    def catch_up(self, dag_id, runs):
        self.airflow.unpause(dag_id)
        wait_for("the catch-up", lambda: len(self.client.runs(dag_id, states=["success"])) == runs, 120)

    def agreed(self, dag_id, *others):
        """What every mirror comes to show of the DAG's backfills."""
        mirrors = (self.by_database, self.by_api, *others)

        def pictures():
            return [picture(each, dag_id) for each in mirrors]

        def agree():
            for each in mirrors:
                each.sync()
            return pictures() == pictures()[:1] * len(mirrors)

        try:
            wait_for("the mirrors to agree", agree, 30)
        finally:
            assert pictures() == pictures()[:1] * len(mirrors)
        assert not any(each.deployment.findings.filter(dag__name=dag_id).exists() for each in mirrors)
        return [(status, [place[2:4] for place in places]) for status, places in pictures()[0]]

    def latecomer(self):
        return LiveLoops(self.airflow, "latecomer", by_api=True)


def picture(loops, dag_id):
    fields = ("logical_date", "partition_key", "outcome", "kept_outcome", "skip_reason")
    backfills = loops.deployment.backfills.requested().filter(dag__name=dag_id).order_by("created_at")
    return [(each.status, list(each.runs.order_by("ordinal").values_list(*fields))) for each in backfills]


@pytest.fixture
def both(airflow, loops):
    return Both(airflow, loops)


RAN, SKIPPED, PURGED = ("success", ""), ("skipped", ""), ("deleted", "success")


def test_backfills_off_the_beat_of_a_timedelta_schedule(both):
    both.catch_up("inferred_beat", 3)
    for start in ("00:00", "00:02"):
        both.backfill(("inferred_beat", f"03-01T{start}:00Z", "03-03T23:59:59Z"))

    assert both.agreed("inferred_beat", both.latecomer()) == [("success", [RAN] * 3)] * 2


def test_partitions_outside_utc(both):
    if both.client.dag("inferred_beat").airflow_version < (3, 3):
        pytest.skip("Partitions are backfilled this way from Airflow 3.3 on.")
    offsets = {"inferred_sent_in_utc": "Z", "inferred_sent_in_seoul": "+09:00"}
    for dag_id in offsets:
        both.airflow.unpause(dag_id)
    for first, last, reprocess in ((8, 10, "none"), (8, 10, "none"), (10, 11, "completed")):
        bounds = {
            name: [f"03-02T{hour:02}:00:00{offset}" for hour in (first, last)] for name, offset in offsets.items()
        }
        both.backfill(*((dag_id, *each, reprocess) for dag_id, each in bounds.items()))

    latecomer = both.latecomer()
    for dag_id in offsets:
        expected = [("success", [RAN] * 3), ("finished", [SKIPPED] * 3), ("success", [RAN] * 2)]
        assert both.agreed(dag_id, latecomer) == expected


def test_a_dag_that_is_deleted_comes_back_and_is_backfilled_again(both):
    client, request = both.client, ("inferred_deleted", "03-01T00:00:00Z", "03-03T00:00:00Z")
    both.airflow.unpause("inferred_deleted")
    both.backfill(request)
    assert both.agreed("inferred_deleted") == [("success", [RAN] * 3)]
    token = client.api.call("GET", "/dags/inferred_beat")["file_token"]

    client.api.call("DELETE", "/dags/inferred_deleted")
    with suppress(ApiError):  # A request for that file is already waiting.
        client.api.call("PUT", f"/parseDagFile/{token}")
    wait_for("its return", lambda: client.dag("inferred_deleted"), 180)
    both.airflow.unpause("inferred_deleted")
    both.backfill(request)

    assert both.agreed("inferred_deleted") == [("removed", [RAN] * 3), ("success", [RAN] * 3)]


def test_what_db_clean_purges_stays_known(both):
    airflow, dag_id = both.airflow, "inferred_purged"
    if airflow.release < (3, 2):
        pytest.skip("`db clean` can be limited to one DAG from Airflow 3.2 on.")
    both.catch_up(dag_id, 2)
    both.backfill((dag_id, "02-01T00:00:00Z", "02-03T00:00:00Z"))
    both.backfill((dag_id, "02-04T00:00:00Z", "02-04T00:00:00Z"))

    def sweep():
        watching = Deployment.objects.filter(pk=both.by_api.deployment.pk)
        watching.update(cursor=watching.get().cursor | {"dag_swept_at": 0, "swept_dag": dag_id[:-1]})
        both.by_api.sync()

    sweep()
    assert both.agreed(dag_id) == [("success", [RAN] * 3), ("success", [RAN])]

    flags = ("--dag-ids", dag_id, "--clean-before-timestamp", timezone.now().isoformat(), "--skip-archive", "--yes")
    flags += ("--tables", "dag_run,task_instance,log")  # With so late a time it would take the DAG's own row too.
    subprocess.run([airflow.venv / "bin/airflow", "db", "clean", *flags], env=airflow._environment(), check=True)
    sweep()
    mirror.sync(both.by_database.deployment, full=True)

    assert both.agreed(dag_id) == [("success", [PURGED] * 3), ("success", [RAN])]
    for loops in (both.by_database, both.by_api):
        gone = DagRun.objects.filter(dag__deployment=loops.deployment, dag__name=dag_id).exclude(removed_at=None)
        assert list(gone.values_list("state", flat=True)) == ["success"] * 5


def test_an_unpaused_dag_shows_in_the_next_cycle(both):
    number = both.create("inferred_unpaused", "03-01T00:00:00Z", "03-03T00:00:00Z")
    mirrored = both.by_api.deployment.backfills.filter(airflow_id=number)
    both.by_api.until("its pause", mirrored.filter(status="paused").exists)

    both.airflow.unpause("inferred_unpaused")
    Deployment.objects.update(due_at=timezone.now())
    mirror.step(both.by_api.deployment.pk)

    assert mirrored.get().status in ("queued", "running", "success")
