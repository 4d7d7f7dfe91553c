"""`make bench` on a company's Airflow, with thousands of DAGs. docs/performance.md holds the results."""

import asyncio
import os
import sqlite3
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from dashboard.demo.local_airflow import USERNAME, LocalAirflow
from dashboard.runtime.supervisor import Supervisor
from tests.benchmarks import wide_airflow
from tests.benchmarks.measuring import cpu_seconds, megabytes, poll_like_tabs, probe
from tests.support.smtp import MailServer
from tests.support.waiting import wait_for

pytestmark = pytest.mark.bench

SOAK_MINUTES = int(os.environ.get("TEST_SOAK_MINUTES", "20"))


@pytest.fixture(scope="module")
def narrow(empty):
    return wide_airflow.widen(empty.copy(), 300)


@pytest.fixture(scope="module")
def wide(empty):
    return wide_airflow.widen(empty.copy(), 3000)


def ours(product, query):
    """The first value of a query on the product's own database."""
    url = product.env.get("DATABASE_URL")
    with closing(psycopg.connect(url) if url else sqlite3.connect(product.home / "backfillwatch.sqlite3")) as database:
        return database.execute(query).fetchone()[0]


def seconds_until(what, probe, since=None):
    since = since or time.monotonic()
    wait_for(what, probe, 1200)
    return time.monotonic() - since


def load_of(product, seconds=60):
    processes = [product.process.pid, *product.descendants()]
    before = cpu_seconds(processes)
    time.sleep(seconds)
    return f"{(cpu_seconds(processes) - before) / seconds:.1%} of a core, {megabytes(processes, 'Pss'):.0f} MB"


def scans_of_definitions(airflow):
    airflow.rows_scanned()  # It waits for the mirror's connection to report.
    return airflow.sql("SELECT seq_scan FROM pg_stat_user_tables WHERE relname = 'serialized_dag'")[0][0]


def test_a_wide_installation(watching, narrow, wide, hundred_thousand):
    deep = probe(watching(hundred_thousand), "first_mirror")
    small_product, airflow = watching(narrow), wide.copy()
    small = probe(small_product, "first_mirror")
    with watching(airflow) as product, MailServer() as mail:
        large = probe(product, "first_mirror")
        assert (small["runs"], large["runs"]) == (30_000, 300_000)
        print(
            f"First mirror of 3,000 DAGs: {large['cpu']:.0f} s of CPU, {large['cpu'] / small['cpu']:.1f}x that of 300; "
            f"per run {large['cpu'] / large['runs'] / (deep['cpu'] / deep['runs']):.2f}x a deep history; "
            f"every backfill read after {large['backfills_after']:.1f} of {large['seconds']:.0f} s; "
            f"{large['megabytes']:.0f} MB; {large['of_definitions']} statements on serialized_dag"
        )
        counts = [probe(each, "quiet_cycles") for each in (small_product, product)]
        print(f"Statements to Airflow in a cycle at 300 DAGs: {counts[0]}, at 3,000: {counts[1]}")

        product.env |= {"EMAIL_URL": f"smtp://127.0.0.1:{mail.port}"}
        product.succeed("subscribe", "ada@example.com")
        browser = product.up().signed_in()
        time.sleep(20)
        scans = scans_of_definitions(airflow)
        print(f"Nothing changing: {load_of(product)}; {scans_of_definitions(airflow) - scans} scans of serialized_dag")

        airflow.sql(wide_airflow.AFTER_A_PURGE)
        is_mirrored = "SELECT count(*) FROM backfills_dagrun WHERE airflow_id > 100000000"
        print(f"A run 100 million ids on shows after {seconds_until('it', lambda: ours(product, is_mirrored)):.1f} s")

        airflow.sql(wide_airflow.MIDNIGHT, run_id="midnight")
        ages = [time.sleep(0.5) or int(browser.get("/dags/?q=none").headers["X-Data-Age"]) for _ in range(60)]
        assert ours(product, "SELECT count(*) FROM backfills_dagrun WHERE run_id = 'midnight'") == 3000
        print(f"Midnight: data at most {max(ages)} s old")
        airflow.sql("UPDATE dag_run SET state = 'success', end_date = now() WHERE run_id = 'midnight'")

        mail.take()
        airflow.sql(wide_airflow.STORM)
        struck, of_kind = time.monotonic(), "SELECT count(*) FROM backfills_finding WHERE kind = '{}'".format
        stranded = seconds_until("the backfills", lambda: ours(product, of_kind("stranded_runs")) == 100, struck)
        lost = seconds_until("the tasks", lambda: ours(product, of_kind("state_mismatch")) == 5000, struck)
        time.sleep(75)
        load, started = load_of(product), time.monotonic()
        assert "5,000 tasks in 300 DAGs lost" in browser.get("/").text
        subjects = [each["Subject"] for each in mail.take()]
        print(
            f"A storm: 100 stranded backfills after {stranded:.0f} s, 5,000 mismatches after {lost:.0f} s. Left open: "
            f"{load}; Overview takes {time.monotonic() - started:.2f} s. Mail: {subjects}"
        )
    airflow.drop()


def test_looking_for_catch_ups_and_clears(watching, wide):
    product = watching(wide)
    product.succeed("sync")
    for kind, (seconds, without) in probe(product, "cost_of_following").items():
        print(
            f"A {kind} cycle of 3,000 DAGs, none behind: {seconds * 1000:.0f} ms, {seconds / without:.2f}x that without"
        )
    assert ours(product, "SELECT count(*) FROM backfills_backfill WHERE followed_as <> ''") == 0


def test_fifty_tabs_on_a_live_backfill_of_100_000_runs(watching, under_way):
    airflow = under_way.copy()
    with watching(airflow) as product, ThreadPoolExecutor() as threads:
        product.succeed("sync")
        path = probe(product, "page", "large")["path"]
        tabs = threads.submit(asyncio.run, poll_like_tabs(product.up(), path, tabs=50, seconds=70))
        browser, delays, left = product.signed_in(), [], 50_000

        def shows_it():
            time.sleep(0.2)
            return f"<b>{left:,}</b> of" in browser.get(path, headers={"X-Revision": "none"}).text

        time.sleep(5)
        while not tabs.done():
            airflow.finish("large", 1)
            left -= 1
            delays.append(seconds_until("the run's end", shows_it))
    times = sorted(seconds for _, seconds in tabs.result())
    errors = [status for status, _ in tabs.result() if status not in (200, 204)]
    print(
        f"50 tabs: a run's end is on offer after {statistics.median(delays):.1f} s (worst of {len(delays)}: "
        f"{max(delays):.1f}); polls take {statistics.median(times):.2f} s (95%: {times[len(times) * 95 // 100]:.2f}), "
        f"{len(errors)} errors"
    )
    airflow.drop()


def test_by_the_api_alone(wide, product, tmp_path):
    """Only Airflow's API server runs, so nothing moves."""
    generated = wide.copy()
    with Supervisor() as supervisor:
        url = generated.url.replace("ql:", "ql+psycopg2:")
        airflow = LocalAirflow(supervisor, tmp_path / "airflow", tmp_path / "dags", database_url=url)
        airflow._start_api_server()
        with airflow.api() as api:
            airflow.wait_for("the API", lambda: api.call("GET", "/version"))
        product.succeed(
            "connect",
            "cloud",
            "--api",
            airflow.url,
            "--username",
            USERNAME,
            "--password-env",
            "PW",
            PW=airflow.password,
        )
        browser, started = product.up().signed_in(), time.monotonic()
        read = "SELECT count(*) FROM backfills_backfill WHERE status = 'running'"
        live = seconds_until("the live backfills", lambda: ours(product, read) == 30, started)
        read = "SELECT count(*) FROM backfills_backfill WHERE status <> 'reading'"
        every = seconds_until("every backfill", lambda: ours(product, read) == 330, started)

        def requests():
            return (airflow.home / "api-server.log").read_text().count("/api/v2/")

        before, started = requests(), time.monotonic()
        ages = [time.sleep(2) or int(browser.get("/dags/?q=none").headers["X-Data-Age"]) for _ in range(45)]
        print(
            f"\nBy the API alone: the live backfills after {live:.0f} s, all after {every:.0f} s. Then "
            f"{(requests() - before) / (time.monotonic() - started):.1f} requests a second, "
            f"data up to {max(ages)} s old"
        )
        product.stop()
    generated.drop()


def test_a_soak(wide, product):
    """Each minute every DAG queues a run and ends the one before, and a backfill moves, while pages are read."""
    airflow = wide.copy().add("live", 10_000, done=100)
    product.succeed("connect", "production", "--database", airflow.url)
    product.succeed("sync")
    browser, sizes = product.up().signed_in(), []
    live = ours(
        product, "SELECT b.id FROM backfills_backfill b JOIN backfills_dag d ON d.id = dag_id AND name = 'live'"
    )
    for minute in range(SOAK_MINUTES):
        ends_at = time.monotonic() + 60
        airflow.sql("UPDATE dag_run SET state = 'success' WHERE state = 'queued' AND backfill_id IS NULL")
        airflow.sql(wide_airflow.MIDNIGHT, run_id=f"minute_{minute}")
        while time.monotonic() < ends_at:
            airflow.finish("live", 3)
            for path in ("/", f"/backfills/{live}/", "/findings/"):
                assert browser.get(path, headers={"X-Revision": "none"}).status_code == 200
            time.sleep(5)
        sizes.append(round(megabytes([product.process.pid, *product.descendants()], "Pss")))
    print(f"\nMemory in MB, minute by minute: {sizes}")
    product.stop()
    airflow.drop()
