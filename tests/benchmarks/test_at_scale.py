"""`make bench`: figures measured on generated Airflow databases. docs/performance.md holds the results."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from tests.benchmarks.generated_airflow import empty_airflow
from tests.support.product import Product
from tests.support.waiting import wait_for

pytestmark = pytest.mark.bench

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def empty(postgres, tmp_path_factory):
    return empty_airflow(postgres, tmp_path_factory.mktemp("airflow"))


@pytest.fixture(scope="module")
def hundred_thousand(empty):
    return empty.copy().add("history_0", 100_000).settle()


@pytest.fixture(scope="module")
def million(hundred_thousand):
    airflow = hundred_thousand.copy()
    for number in range(1, 10):
        airflow.add(f"history_{number}", 100_000)
    return airflow.settle()


@pytest.fixture(scope="module")
def under_way(empty):
    return empty.copy().add("large", 100_000, done=50_000).add("medium", 10_000, done=5000).settle()


@pytest.fixture(params=["SQLite", "PostgreSQL"])
def watching(request, postgres, tmp_path):
    """Connects an Airflow to a new installation."""
    print(f"\nOur database: {request.param}")

    def connect(airflow):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        product = Product(folder)
        if request.param == "PostgreSQL":
            product.env["DATABASE_URL"] = postgres.new_database()
        product.succeed("connect", "production", "--database", airflow.url)
        return product

    return connect


def probe(product, *arguments):
    command = [sys.executable, "-m", "tests.benchmarks.probes", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=product.env, cwd=ROOT))


def test_the_first_mirror_and_a_cycle_beside_its_history(watching, hundred_thousand, million):
    mirrors, cycles = [], []
    for history in (hundred_thousand, million):
        airflow = history.copy()
        product = watching(airflow)
        if history is hundred_thousand:
            bare = probe(product, "bare_copy", airflow.url)
        mirrors.append(probe(product, "first_mirror"))
        airflow.add("live", 1096, done=100).sql("ANALYZE")
        product.succeed("sync")
        cycles.append(probe(product, "cycles", airflow.url, "live", 1))
        airflow.drop()

    small, large = mirrors
    assert (small["runs"], large["runs"]) == (100_000, 1_000_000)
    print(
        f"First mirror, 100,000 runs: {small['seconds']:.1f} s, "
        f"bare driver {bare:.1f} s, {small['seconds'] / bare:.1f}x"
    )
    print(
        f"First mirror, 1,000,000 runs: {large['seconds']:.0f} s, {large['seconds'] / small['seconds']:.1f}x that, "
        f"{large['megabytes']:.0f} MB at most"
    )
    for kind in ("plain", "survey"):
        small, large = (each[kind] for each in cycles)
        print(
            f"A {kind} cycle beside 1,000,000 runs: {large['seconds'] * 1000:.0f} ms, beside 100,000: "
            f"{small['seconds'] * 1000:.0f} ms, {large['seconds'] / small['seconds']:.2f}x; "
            f"rows in full scans: {large['scanned']} and {small['scanned']}, "
            f"through indexes: {large['fetched']} and {small['fetched']}"
        )


def test_pages_and_cycles_of_a_large_backfill(watching, under_way):
    airflow = under_way.copy()
    product = watching(airflow)
    product.succeed("sync")
    medium, large = (probe(product, "page", dag) for dag in ("medium", "large"))
    print(
        f"Page of 100,000 runs: {large['seconds'] * 1000:.0f} ms, of 10,000: {medium['seconds'] * 1000:.0f} ms, "
        f"{large['seconds'] / medium['seconds']:.2f}x; {large['kilobytes']:.0f} kB gzipped"
    )
    print(f"Unchanged poll: {large['poll']} in {large['queries']} queries")
    for changed in (10, 100):
        cycle = probe(product, "cycles", airflow.url, "large", changed)["plain"]
        print(
            f"{changed} of 100,000 runs changed: {cycle['read']} rows read from Airflow, {cycle['written']} written, "
            f"{cycle['seconds']:.1f} s; its server visited {cycle['scanned'] + cycle['fetched']:,}"
        )


def test_two_hundred_tabs(watching, under_way):
    with watching(under_way) as product:
        product.succeed("sync")
        path = probe(product, "page", "medium")["path"]
        answers = asyncio.run(poll_like_tabs(product.up(), path, tabs=200, seconds=70))
    errors = [status for status, _ in answers if status not in (200, 204)]
    times = sorted(seconds for _, seconds in answers)
    print(
        f"200 tabs for 70 s: {len(answers):,} polls, {len(errors)} errors; "
        f"median {statistics.median(times) * 1000:.0f} ms, slowest {times[-1]:.1f} s"
    )


async def poll_like_tabs(product, path, *, tabs, seconds):
    """As the page does: every 1.5 s, giving up after 10."""
    browser = product.signed_in()
    first_revision, answers, end = browser.get(path).headers["X-Revision"], [], time.monotonic() + seconds

    async def tab(number):
        revision = first_revision
        async with httpx.AsyncClient(base_url=product.url, cookies=browser.cookies, timeout=10, verify=False) as client:
            await asyncio.sleep(1.5 * number / tabs)
            while (started := time.monotonic()) < end:
                try:
                    response = await client.get(path, headers={"X-Revision": revision})
                    status, revision = response.status_code, response.headers.get("X-Revision", "")
                except httpx.HTTPError as error:
                    status = type(error).__name__
                answers.append((status, time.monotonic() - started))
                await asyncio.sleep(max(started + 1.5 - time.monotonic(), 0))

    await asyncio.gather(*map(tab, range(tabs)))
    return answers


def test_logins_and_a_live_backfill_during_the_first_mirror(million, product):
    airflow = million.copy().add("live", 1096, done=100)
    product.succeed("connect", "production", "--database", airflow.url)
    browser, started = product.up().signed_in(), time.monotonic()

    def overview(query):
        return browser.get(f"/?{query}").text

    logins, delays, done = [], [], 100
    wait_for("the live backfill", lambda: f"{1096 - done} queued" in overview("q=live"))
    wait_for("the progress note", lambda: "Still reading" in overview("q=live"))
    while "Still reading" in overview("q=live"):
        began = time.monotonic()
        assert product.signed_in().get("/").url.path == "/"
        logins.append(time.monotonic() - began)
        airflow.finish("live", 1)
        began, done = time.monotonic(), done + 1
        wait_for("the run", lambda left=1096 - done: time.sleep(0.3) or f"{left} queued" in overview("q=live"))
        delays.append(time.monotonic() - began)
        time.sleep(5)
    print(
        f"\n`up` mirrors 1,000,000 runs in {time.monotonic() - started:.0f} s. Meanwhile a login takes "
        f"{statistics.median(logins):.1f} s (worst {max(logins):.1f}), and a live run shows after "
        f"{statistics.median(delays):.1f} s (worst {max(delays):.1f})"
    )
    product.stop()
    airflow.drop()


def test_idle(empty, product):
    airflow = empty.copy().add("orders", 1096).add("scheduled", 5000, as_backfill=False).settle()
    product.succeed("connect", "production", "--database", airflow.url)
    product.succeed("sync")
    product.up().signed_in()
    time.sleep(15)
    processes = [product.process.pid, *product.descendants()]
    before = cpu_seconds(processes)
    time.sleep(60)
    print(
        f"\nIdle `up`: {(cpu_seconds(processes) - before) / 60:.1%} of a core, "
        f"{megabytes(processes, 'Pss'):.0f} MB ({megabytes(processes, 'Rss'):.0f} MB resident)"
    )


def cpu_seconds(processes):
    stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in processes)
    return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")


def megabytes(processes, measure):
    lines = (line for pid in processes for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{measure}:")) / 1024
