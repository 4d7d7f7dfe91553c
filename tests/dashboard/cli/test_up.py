"""`backfillwatch up`, with its real web server, worker and beat."""

import os
import signal
import socket

import httpx
import pytest
from django.utils import timezone

from tests.support.airflow_database import backfill_id
from tests.support.product import is_alive
from tests.support.waiting import wait_for


def test_it_serves_mirrors_recovers_and_stops(product, airflow_db):
    del product.env["BACKFILLWATCH_ADMIN_PASSWORD"]
    product.up()
    password = product.wait_for_output(r"shown only once: (\S+)")[1]
    assert product.url.startswith("http://127.0.0.1:")
    assert httpx.get(f"{product.url}/static/css/base.css").status_code == 200
    assert "already running" in product.run("up", "--port", product.url.rpartition(":")[2]).stderr
    browser = product.signed_in(password)
    assert "Connect Airflow" in browser.get("/").text

    product.succeed("connect", "production", "--database", airflow_db.load("af332_2_open").url)
    wait_for("the worker to mirror", lambda: "will never start" in browser.get("/").text)

    (worker,) = (pid for pid, command in product.descendants().items() if " worker " in command)
    os.kill(worker, signal.SIGKILL)
    airflow_db.update_run(backfill_id("pause_dag"), 6, state="failed", end_date=timezone.now())
    wait_for("a new worker to mirror", lambda: "1 marked failed" in browser.get("/?q=customers_rollup").text)

    children = product.descendants()
    product.process.kill()
    wait_for("the children to end with it", lambda: not any(map(is_alive, children)))

    product.up("--port", product.url.rpartition(":")[2])
    assert "shown only once" not in product.wait_for_output(r"(?s).*Ctrl-C stops it")[0]
    assert "Overview" in product.signed_in(password).get("/").text
    children = product.descendants()
    assert product.stop() == 0
    assert len(children) >= 3 and not any(map(is_alive, children))


def test_a_taken_port_is_a_clear_error(product):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = product.run("up", "--port", port)

    assert done.returncode == 2
    assert done.stderr == f"backfillwatch: Port {port} on 127.0.0.1 is already in use. Choose another with --port.\n"


@pytest.mark.servers
def test_it_runs_on_postgresql_and_redis(product, airflow_db, postgres, redis_url):
    product.env |= {"DATABASE_URL": postgres.new_database(), "REDIS_URL": redis_url}
    product.up()

    product.succeed("connect", "production", "--database", airflow_db.load("af332_2_open").url)

    wait_for("the worker to mirror", lambda: len(product.findings("production")) == 14)
    assert not (product.home / "backfillwatch.sqlite3").exists()
    # The embedded broker's folder of messages is empty most of the time too, but this one would stay.
    assert not (product.home / "broker-control").exists()
