"""`make test-manual`: does the README's repair and each job page on one demo, by running their shell blocks.

A block is changed only as its reader would change it: for the demo's port and data folder, and for the placeholders
ID and FINDING_ID. Each question on the terminal is answered with yes. What a page promises is looked up in Airflow.
"""

import json
import os
import pty
import re
import subprocess
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from scheduler.airflow.api.rest import Api
from tests.support.manual import ROOT, section, shell_blocks
from tests.support.product import Product
from tests.support.waiting import wait_for

pytestmark = pytest.mark.live


class Terminal:
    """Runs a page's blocks in turn, in a shell where the demo page's first steps have been taken."""

    def __init__(self, demo, text, folder):
        self.demo, self.blocks, self.variables = demo, shell_blocks(text), folder / "variables.sh"
        self.variables.write_text("")

    def run(self, block, status=0, **placeholders):
        block = block.replace("http://127.0.0.1:8000", self.demo.url)
        block = block.replace("~/.local/share/backfillwatch", str(self.demo.home))
        for name, value in placeholders.items():
            block = re.sub(rf"\b{name}\b", str(value), block)
        script = f"source {self.variables}\ntrap 'export -p > {self.variables}' EXIT\n{block}"
        keyboard, stdin = pty.openpty()
        try:
            os.write(keyboard, b"y\n")
            options = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "timeout": 900}
            done = subprocess.run(["bash", "-ec", script], cwd=ROOT, env=self.demo.env, text=True, **options)
        finally:
            os.close(keyboard)
            os.close(stdin)
        print(f"$ {block}{done.stdout}")
        assert done.returncode == status
        return done.stdout

    def next(self, status=0, **placeholders):
        return self.run(self.blocks.pop(0), status, **placeholders)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Product(tmp_path_factory.mktemp("demo")) as product:
        product.up("--demo")
        assert product.wait_for_output("Demo: (ready|stopped short.*)", seconds=900)[1] == "ready"
        yield product


@pytest.fixture(scope="module")
def airflow(demo):
    url = demo.wait_for_output(r"own UI is at (\S+)")[1]
    with Api(url, username="admin", password=(demo.home / "demo/admin_password").read_text()) as api:
        yield api


@pytest.fixture
def job(demo, tmp_path):
    """A function that opens a job page in a terminal. The test must run every block of it."""
    opened = []

    def open_page(name):
        terminal = Terminal(demo, (ROOT / f"docs/jobs/{name}.md").read_text(), tmp_path)
        (first_steps,) = shell_blocks(section((ROOT / "docs/demo.md").read_text(), "The command line"))
        assert "orders_daily" in terminal.run(first_steps)
        opened.append(terminal)
        return terminal

    yield open_page
    assert [block for terminal in opened for block in terminal.blocks] == []


def run_states(airflow, dag_id):
    runs = airflow.call("GET", f"/dags/{dag_id}/dagRuns", params={"limit": 100})["dag_runs"]
    return {run["logical_date"][:10]: run["state"] for run in runs}


def successes(airflow, dag_id):
    """When each task ended well, by its id and its day."""
    answer = airflow.call("GET", f"/dags/{dag_id}/dagRuns/~/taskInstances", params={"limit": 100, "state": "success"})
    return {
        (task["task_id"], task["logical_date"][:10]): datetime.fromisoformat(task["end_date"])
        for task in answer["task_instances"]
    }


def days(month, numbers):
    return {f"{month}-{number:02}" for number in numbers}


def sales(airflow):
    return successes(airflow, "sales_daily") | successes(airflow, "sales_weekly")


def assert_sales_were_repaired(before, after):
    weeks = (9, 16, 23)
    assert before.keys() == after.keys()
    assert {key for key in after if after[key] != before[key]} == {
        *((task, day) for task in ("transform", "load") for day in days("2025-03", range(3, 24))),
        *((task, day) for task in ("wait_for_days", "summarise") for day in days("2025-03", weeks)),
    }
    for sunday in weeks:
        loaded = max(after["load", day] for day in days("2025-03", range(sunday - 6, sunday + 1)))
        assert after["summarise", f"2025-03-{sunday:02}"] > loaded


def test_each_job_page_has_a_test():
    pages = {f"test_{page.stem.replace('-', '_')}" for page in (ROOT / "docs/jobs").glob("*.md")}
    assert pages <= globals().keys()


def test_the_readmes_repair(demo, airflow, tmp_path):
    text = section((ROOT / "README.md").read_text(), "Repair three weeks of wrong data")
    terminal, before = Terminal(demo, text, tmp_path), sales(airflow)
    assert "Launch this plan?" in terminal.next()
    assert terminal.blocks == []
    assert_sales_were_repaired(before, sales(airflow))


def test_fix_wrong_data(job, airflow):
    terminal, before = job("fix-wrong-data"), sales(airflow)
    assert "sales_daily → sales_weekly" in terminal.next()
    chain = re.search(r"[Cc]hain (\d+)", terminal.next())[1]
    assert_sales_were_repaired(before, sales(airflow))
    report = terminal.next(ID=chain)
    assert "transform used the wrong tax rate" in report
    assert "sales_weekly" in report


def test_at_night(job, demo, airflow):
    terminal = job("at-night")
    number = re.search(r"#(\d+)", terminal.next(status=3))[1]
    assert run_states(airflow, "search_index") == dict.fromkeys(days("2024-01", (1, 2, 3)), "success")
    assert "20:00-06:00" in terminal.next(ID=number)

    def does_as_the_window_says():
        now = datetime.now(ZoneInfo("Europe/Berlin"))
        if now.weekday() >= 5 or now.hour >= 20 or (now.hour < 6 and now.weekday() > 0):
            return len(run_states(airflow, "search_index")) > 3
        return "outside_window" in demo.succeed("status", number, "--format", "json")

    wait_for("the backfill to keep to its window", does_as_the_window_says, 180)
    terminal.next(ID=number)
    wait_for("the cancel", lambda: status_of(demo, "search_index") == "cancelled", 180)


def status_of(demo, dag_id):
    """Of the DAG's newest backfill."""
    return json.loads(demo.succeed("list", "--dag", dag_id, "--format", "json"))["items"][0]["status"]


def test_stuck(job, demo, airflow):
    terminal = job("stuck")
    number = re.search(r"^(\d+) .* stock_forecast", terminal.next(), re.MULTILINE)[1]
    assert "pool forecasting, which does not exist" in terminal.next(ID=number)
    terminal.next()
    august = dict.fromkeys(days("2025-08", range(1, 6)), "success").items()
    wait_for("the backfill to go on", lambda: august <= run_states(airflow, "stock_forecast").items(), 300)

    stranded = {day for day, state in run_states(airflow, "invoices_export").items() if state == "queued"}
    assert len(stranded) == 3
    finding = re.search(r"stranded_runs: invoices_export.*finding (\d+)", terminal.next(status=1))[1]
    terminal.next(FINDING_ID=finding)
    mended = dict.fromkeys(stranded, "success").items()
    wait_for("the stranded dates", lambda: mended <= run_states(airflow, "invoices_export").items(), 300)


def test_fill_gaps(job, airflow):
    terminal, before = job("fill-gaps"), successes(airflow, "exchange_rates")
    assert "4 runs" in terminal.next()
    assert successes(airflow, "exchange_rates") == before
    terminal.next()
    new = successes(airflow, "exchange_rates").items() - before.items()
    assert {day for (_, day), _ in new} == days("2025-03", (5, 12, 13, 18))


def test_skip_catch_up(job, airflow):
    terminal = job("skip-catch-up")
    terminal.next()
    terminal.next()
    june = dict.fromkeys(days("2025-06", range(1, 31)), "success")
    wait_for("the last two days", lambda: run_states(airflow, "newsletter") == june, 300)
    assert {day for _, day in successes(airflow, "newsletter")} == days("2025-06", (29, 30))


def test_from_ci(job, airflow, tmp_path):
    terminal = job("from-ci")
    terminal.next()
    (ci_job,) = terminal.blocks
    terminal.run(f"export BACKFILLWATCH_HOME={tmp_path / 'nothing'}\n")
    assert "Launch this plan?" not in terminal.next()
    done = successes(airflow, "payments_sync")
    assert {day for _, day in done} >= days("2025-07", range(1, 8))
    terminal.run(ci_job)
    assert successes(airflow, "payments_sync") == done
    assert not (tmp_path / "nothing").exists()


def test_team(job):
    terminal = job("team")
    assert "Their password" in terminal.next()
    assert json.loads(terminal.next()).items() >= {"members": ["analyst"], "dags": 2}.items()
    assert "sales-data@example.com" in terminal.next()
    seen = {line.split()[2] for line in terminal.next().splitlines()[1:]}
    assert "sales_daily" in seen
    assert seen <= {"sales_daily", "sales_weekly"}
