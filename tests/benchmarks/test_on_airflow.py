"""`make bench`: figures measured on a real Airflow. docs/performance.md holds the results."""

import json
import re
import statistics
import time
from datetime import UTC, datetime
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from tests.support.browser import signed_in_page
from tests.support.real_airflow import real_airflow
from tests.support.replay import error_of_estimate
from tests.support.waiting import wait_for

pytestmark = pytest.mark.bench


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, postgres):
    with real_airflow(tmp_path_factory.mktemp("airflow"), postgres) as running:
        yield running


@pytest.fixture
def create(airflow, product):
    airflow.connect_product(product.up())

    def launch(dag, first, last, cap, *flags):
        airflow.unpause(dag)
        product.succeed(
            "create", "production", dag, "--from", first, "--to", last, "--max-active-runs", cap, "--yes", *flags
        )

    return launch


def spans(airflow, dag, number):
    query = "SELECT start_date, end_date FROM dag_run WHERE dag_id = %s AND state = 'success' ORDER BY start_date"
    return wait_for(dag, lambda: time.sleep(1) or (len(rows := airflow.sql(query, dag)) == number and rows), 900)


def test_fifty_runs_at_a_cap_of_one(airflow, create):
    seconds = {}
    for mode, flags in (("native", ()), ("ordered", ("--ordered",))):
        create(f"bench_{mode}", "2025-01-01", "2025-02-19", 1, *flags)
        runs = spans(airflow, f"bench_{mode}", 50)
        seconds[mode] = (runs[-1].end_date - runs[0].start_date).total_seconds()
    ratio = seconds["ordered"] / seconds["native"]
    print(
        f"\n50 runs at a cap of one: ordered {seconds['ordered']:.1f} s, native {seconds['native']:.1f} s, {ratio:.2f}x"
    )


def test_the_end_time_and_how_soon_a_page_shows_a_run(airflow, create, product, tmp_path):
    create("bench_varied", "2025-01-01", "2025-04-30", 3)
    seen = {}
    with signed_in_page(product.url) as page:
        page.locator(".backfills").get_by_role("link", name="bench_varied").click()
        for ordinal in range(10, 120, 5):
            is_shown = f"() => document.querySelector('#run-{ordinal}.success')"
            page.wait_for_function(is_shown, polling=50, timeout=120_000)
            seen[ordinal] = datetime.now(UTC)
        expect(page.locator("#grid .success")).to_have_count(120)
    runs = spans(airflow, "bench_varied", 120)

    delays = [(at - runs[ordinal - 1].end_date).total_seconds() for ordinal, at in seen.items()]
    print(f"\nA run's end shows in an open page: median {statistics.median(delays):.1f} s, worst {max(delays):.1f} s")
    print(f"End time estimated at 25% done: off by {error_of_estimate(runs, cap=3, done=0.25)[0]:+.0%}")
    (tmp_path / "replay.json").write_text(json.dumps([[str(at) for at in run] for run in runs]))
    print(f"Its runs are in {tmp_path / 'replay.json'}")


def test_ten_thousand_dates_to_the_first_running_run_and_their_page(airflow, create, product):
    seconds = {}
    for mode, flags in (("ordered", ("--ordered",)), ("native", ())):
        dag, requested = f"bench_{mode}_large", datetime.now(UTC)
        create(dag, "2023-01-01 00:00", "2024-02-21 15:00", 1, *flags)
        query = "SELECT min(start_date) FROM dag_run WHERE dag_id = %s"
        started = wait_for(dag, lambda d=dag, q=query: time.sleep(0.5) or airflow.sql(q, d)[0].min, 900)
        seconds[mode] = (started - requested).total_seconds()
        airflow.client.set_dag_paused(dag, True)
    ratio = seconds["native"] / seconds["ordered"]
    print(
        f"\n10,000 dates to the first run: ordered {seconds['ordered']:.1f} s, "
        f"native {seconds['native']:.1f} s, {ratio:.1f}x"
    )

    started = time.perf_counter()
    listed = list(airflow.client.api.pages(f"/dags/{dag}/dagRuns", "dag_runs", identity="dag_run_id", order_by="id"))
    paging, browser = time.perf_counter() - started, product.signed_in()
    path = re.search(r'href="(/backfills/\d+/)"', browser.get(f"/?q={dag}").text)[1]
    wait_for("its runs", lambda: time.sleep(1) or "of 10,000" in browser.get(path).text)
    # No two addresses are the same, so no drawing comes from the cache.
    showing = statistics.median(browser.get(f"{path}?from={first}").elapsed.total_seconds() for first in range(2, 17))
    print(
        f"The state of {len(listed):,} runs: our page {showing * 1000:.0f} ms, "
        f"paging Airflow's API {paging:.1f} s, {paging / showing:.0f}x"
    )


def test_one_task_of_ten_on_thirty_dates(airflow, create):
    """The bare clear keeps the runs in their native backfill, and so under the same cap."""
    dag, days, cap = "ten_steps", ("2025-01-01", "2025-01-30"), 3
    by_range = {"start_date": f"{days[0]}T00:00:00Z", "end_date": f"{days[1]}T00:00:00Z", "task_ids": ["step_5"]}
    bare = by_range | {"only_failed": False, "reset_dag_runs": True, "dry_run": False}
    ended = "SELECT count(*), min(queued_at), max(end_date) FROM dag_run WHERE dag_id = %s AND state = 'success'"

    def cost(begin):
        """In task executions, and in seconds from the first run being queued to the last one's end."""
        before, since = len(airflow.executed(dag)), datetime.now(UTC)
        begin()
        query = f"{ended} AND queued_at > %s"
        wait_for(dag, lambda: time.sleep(1) or airflow.sql(query, dag, since)[0][0] == 30, 1800)
        _, first, last = airflow.sql(query, dag, since)[0]
        return len(airflow.executed(dag)) - before, (last - first).total_seconds()

    native = cost(lambda: create(dag, *days, cap))
    wait_for("its closing", lambda: time.sleep(1) or airflow.client.backfills(dag)[0].is_closed, 120)
    print(f"A native backfill of 10 tasks on 30 dates: {native[0]} task executions, in {native[1]:.0f} s")
    for seconds in (0, 10):
        (airflow.home / f"seconds_{dag}").write_text(str(seconds))
        _, cleared = cost(lambda: airflow.client.api.call("POST", f"/dags/{dag}/clearTaskInstances", json=bare))
        executions, chosen = cost(lambda: time.sleep(10) or create(dag, *days, cap, "--task", "step_5"))
        print(
            f"One of them, which works for {seconds} s: {executions} task executions, {executions / native[0]:.2f}x; "
            f"{chosen:.1f} s against {cleared:.1f} s for one bare range clear, {chosen / cleared:.2f}x"
        )


def test_three_dags_by_twenty_dates_at_a_cap_of_one(airflow, create, product):
    days, seconds = ("2025-01-01", "2025-01-20", 1), {}
    chained, in_turn = ([f"bench_{kind}_{number}" for number in range(3)] for kind in ("chained", "in_turn"))
    seconds["in turn"] = 0
    for dag in in_turn:
        create(dag, *days)
        runs = spans(airflow, dag, 20)
        seconds["in turn"] += (runs[-1].end_date - runs[0].start_date).total_seconds()
    for upstream, downstream in pairwise(chained):
        airflow.unpause(downstream)
        product.succeed("link", "production", upstream, downstream, "--offset", "0")
    create(chained[0], *days, "--with-downstream")
    last, first = (spans(airflow, dag, 20) for dag in (chained[-1], chained[0]))
    seconds["chain"] = (last[-1].end_date - first[0].start_date).total_seconds()
    print(
        f"\n3 DAGs by 20 dates at a cap of one: a chain {seconds['chain']:.1f} s, three native backfills in turn "
        f"{seconds['in turn']:.1f} s, {seconds['chain'] / seconds['in turn']:.2f}x"
    )


def test_the_estimate_and_yielding_with_a_pool_of_three_and_a_cap_of_ten(airflow, create, product):
    dag, client = "bench_pooled", airflow.client
    client.api.call("POST", "/pools", json={"name": "warehouse", "slots": 3})
    create(dag, "2024-01-01", "2024-01-03", 3, "--ordered")
    done = len(spans(airflow, dag, 3))

    def run(month, *flags):
        """Returns the plan's estimate, and the times of its 30 runs."""
        nonlocal done
        wait_for(
            "the last one's end",
            lambda: time.sleep(1) or not product.run(*asked(month, *flags), "--dry-run").returncode,
        )
        estimate = json.loads(product.succeed(*asked(month, *flags), "--yes"))["estimate"]
        runs = spans(airflow, dag, done := done + 30)[-30:]
        return estimate, runs[0].start_date, max(run.end_date for run in runs)

    def asked(month, *flags):
        dates = ("--from", f"2025-{month}-01", "--to", f"2025-{month}-30")
        return "create", "production", dag, *dates, "--max-active-runs", 10, "--format", "json", *flags

    for month, mode in (("01", ()), ("03", ("--ordered",))):
        estimate, first, last = run(month, *mode)
        low, high, took = estimate["low_seconds"], estimate["high_seconds"], (last - first).total_seconds()
        print(
            f"\n30 dates {mode or 'native'}: planned {low:.0f} to {high:.0f} s, took {took:.0f} s; the middle "
            f"is off by {(low + high) / 2 / took - 1:+.0%}. {estimate['limit']}"
        )

    airflow.unpause("bench_production")
    delays = """SELECT extract(epoch FROM t.start_date - r.run_after) AS seconds FROM dag_run r JOIN task_instance t
        USING (dag_id, run_id) WHERE dag_id = 'bench_production' AND r.run_after BETWEEN %s AND %s"""
    for month, flags in (("04", ()), ("05", ("--yield-to-schedule",))):
        _, first, last = run(month, *flags)
        wait_for(
            "production", lambda a=first, b=last: time.sleep(1) or all(row.seconds for row in airflow.sql(delays, a, b))
        )
        seconds = [f"{row.seconds:.1f}" for row in airflow.sql(delays, first, last)]
        print(
            f"Scheduled tasks beside {flags or 'a native backfill'} started {', '.join(seconds)} s after they were due"
        )
    client.set_dag_paused("bench_production", True)
