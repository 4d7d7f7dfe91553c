"""Catch-ups and clears on a real Airflow, followed by its database and by its API alone at once."""

import re
from datetime import UTC, datetime, timedelta
from urllib.parse import quote
from zoneinfo import ZoneInfo

import httpx

from dashboard.demo.local_airflow import USERNAME
from tests.support.waiting import wait_for

DAG, SOURCES = "behind", ("production", "cloud")
DATES = [(datetime(2025, 2, 1, tzinfo=ZoneInfo("America/New_York")) + timedelta(n)).astimezone(UTC) for n in range(60)]


class Watcher:
    """The installed product, through its JSON API."""

    def __init__(self, product):
        self.product = product
        self.token = re.search(r"\S{30,}", product.succeed("manage", "create_token", "admin"))[0]

    def call(self, method, path, **options):
        headers = {"Authorization": f"Bearer {self.token}"}
        answer = httpx.request(method, f"{self.product.url}/api/v1{path}", headers=headers, timeout=30, **options)
        return answer.raise_for_status().json()

    def followed(self, name, dag=DAG):
        listed = self.call("GET", "/backfills", params={"origin": "all", "deployment": name, "dag_id": dag})
        return listed["items"][::-1]

    def shows(self, number, **fields):
        """Waits until each deployment has so many backfills, the last with these fields. Returns those."""

        def last_ones():
            found = [self.followed(name) for name in SOURCES]
            assert all(len(each) <= number for each in found), found
            fits = all(len(each) == number and fields.items() <= each[-1].items() for each in found)
            return fits and [each[-1] for each in found]

        return wait_for(f"backfill {number} with {fields}", last_ones, 240)

    def dates(self, backfill):
        runs = self.call("GET", f"/backfills/{backfill['id']}/runs", params={"limit": 100})["items"]
        return [datetime.fromisoformat(run["logical_date"]) for run in runs]


def test_a_catch_up_and_each_kind_of_clear(airflow, product):
    airflow.wait_for("the DAGs", lambda: airflow.client.dag(DAG))
    airflow.connect_product(product.up())
    product.succeed(
        "connect", "cloud", "--api", airflow.url, "--username", USERNAME, "--password-env", "PW", PW=airflow.password
    )
    watcher, send = Watcher(product), airflow.client.api.call

    def restart(meanwhile):
        assert product.stop() == 0
        meanwhile()
        product.up()

    def clear_tasks(**request):
        send("POST", f"/dags/{DAG}/clearTaskInstances", json={"dry_run": False, "only_failed": False, **request})

    def run_id(date):
        return airflow.client.runs(DAG, date, date)[0].run_id

    airflow.failure_switch(DAG, "2025-02-03").touch()
    airflow.unpause("punctual")
    airflow.unpause(DAG)
    # By the API it is seen later, perhaps when its last run has been created.
    (by_database,) = wait_for(
        "the catch-up", lambda: [each for each in watcher.followed(SOURCES[0]) if each["total"]], 120
    )
    assert (by_database["origin"], by_database["total"]) == ("catchup", 60)
    assert by_database["counts"]["waiting"] > 0 and watcher.dates(by_database) == DATES

    watcher.call("POST", f"/backfills/{by_database['id']}/pause")
    watcher.shows(1, status="paused", total=60)
    assert airflow.client.is_dag_paused(DAG)
    restart(lambda: airflow.unpause(DAG))
    ended = watcher.shows(1, status="failed", counts={"success": 59, "failed": 1}, are_tasks_read=True)
    assert [watcher.dates(each) for each in ended] == [DATES, DATES]

    # Three retries of ours, so that they would be a clear if they were anyone else's.
    airflow.failure_switch(DAG, "2025-02-03").unlink()
    for date in DATES[3:5]:
        airflow.client.mark(DAG, run_id(date), "failed")
    watcher.shows(1, counts={"success": 57, "failed": 1, "marked_failed": 2})
    watcher.call("POST", f"/backfills/{by_database['id']}/retry", json={})
    watcher.shows(1, status="success", counts={"success": 60})

    restart(lambda: clear_tasks(start_date=DATES[10].isoformat(), end_date=DATES[14].isoformat()))
    for each in watcher.shows(
        2, origin="clear", status="success", created_by=USERNAME, tasks=None, are_tasks_read=True
    ):
        assert watcher.dates(each) == DATES[10:15]

    singles = [DATES[40], DATES[20], DATES[30]]
    for date in singles:
        send("POST", f"/dags/{DAG}/dagRuns/{quote(run_id(date), safe='')}/clear", json={"dry_run": False})
    for each in watcher.shows(3, origin="clear", status="success", total=3):
        assert watcher.dates(each) == sorted(singles)

    # As Airflow's grid does it: one task of one run, and of all that follow. Airflow 3.0 takes only a date for that.
    from_run = {"dag_run_id": run_id(DATES[56]), "include_future": True}
    clear_tasks(task_ids=["publish"], **{"start_date": DATES[56].isoformat()} if airflow.release < (3, 1) else from_run)
    for each in watcher.shows(4, origin="clear", status="success", tasks=["publish"]):
        assert watcher.dates(each) == DATES[56:]

    for name in SOURCES:
        catch_up = watcher.followed(name)[0]
        assert (catch_up["status"], catch_up["counts"]) == ("success", {"success": 48, "taken_over": 12})
        assert watcher.followed(name, "punctual") == [] != airflow.client.runs("punctual")
    assert watcher.call("GET", "/backfills", params={"dag_id": DAG})["items"] == []
    assert watcher.call("GET", "/findings", params={"dag_id": DAG})["items"] == []
    airflow.client.set_dag_paused("punctual", True)
