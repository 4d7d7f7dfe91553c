"""`make bench`: figures measured on generated Airflow databases. docs/performance.md holds the results."""

import asyncio
import statistics
import time

import pytest

from tests.benchmarks.measuring import cpu_seconds, megabytes, poll_like_tabs, probe
from tests.support.waiting import wait_for

pytestmark = pytest.mark.bench


@pytest.fixture(scope="module")
def million(hundred_thousand):
    airflow = hundred_thousand.copy()
    for number in range(1, 10):
        airflow.add(f"history_{number}", 100_000)
    return airflow.settle()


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
