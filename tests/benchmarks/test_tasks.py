"""`make bench`: what tasks by dates cost. docs/performance.md holds the results."""

import pytest

from tests.benchmarks.measuring import probe

pytestmark = pytest.mark.bench


def test_ten_thousand_dates_by_fifty_tasks(watching, empty):
    airflow = empty.copy().add("tasks", 10_000, done=9000).add_tasks("tasks", 50)
    airflow.add("plain", 10_000, done=9000).settle()
    product = watching(airflow)
    first = probe(product, "runs_then_tasks")
    print(
        f"10,000 dates by 50 tasks: the runs show after {first['runs']:.1f} s, the tasks {first['tasks']:.0f} s later"
    )
    baseline = probe(product, "page", "plain")["seconds"]
    for name, query in (("Its page", ""), ("with every row", "?open=*"), ("with a cell open", "?run=3&task=step_007")):
        page = probe(product, "page", "tasks", query)
        print(
            f"{name}: {page['seconds'] * 1000:.0f} ms, {page['seconds'] / baseline:.1f}x that of 10,000 runs of two "
            f"tasks; {page['kilobytes']:.0f} kB gzipped"
        )
    cycle = probe(product, "cycles", airflow.url, "tasks", 10)["plain"]
    print(
        f"10 of its runs changed: {cycle['read']} rows read from Airflow, {cycle['written']} written; "
        f"rows in full scans: {cycle['scanned']}"
    )
    airflow.drop()


def test_two_hundred_tasks(watching, empty):
    airflow = empty.copy().add("tasks", 10_000, done=2000).add_tasks("tasks", 200).settle()
    product = watching(airflow)
    product.succeed("sync")
    for name, query in (("10,000 dates by 200 tasks", ""), ("with every row", "?open=*")):
        page = probe(product, "page", "tasks", query)
        print(f"{name}: {page['seconds'] * 1000:.0f} ms, {page['kilobytes']:.0f} kB gzipped")
    airflow.drop()
