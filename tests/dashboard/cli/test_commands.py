import json
import subprocess
import sys
from pathlib import Path

import pytest

from dashboard.cli import main
from tests.support.airflow_database import captured_at, expected_findings
from tests.support.mirroring import comparable


def test_check_database_needs_no_set_up_and_leaves_nothing_behind(product, airflow_db):
    airflow_db.load("af332_2_open", as_of_now=False)

    done = product.run("check", "--database", airflow_db.url, "--now", captured_at("af332_2_open"), "--format", "json")

    findings = json.loads(done.stdout)["findings"]
    assert done.returncode == 1
    assert comparable(findings) == comparable(expected_findings("af332_2_open"))
    assert {finding["id"] for finding in findings} == {None}
    assert not product.home.exists()


def test_now_decides_whether_an_empty_backfill_is_old(airflow_db, capsys):
    airflow_db.load("af332_1_healthy", as_of_now=False)
    check = ["check", "--database", airflow_db.url, "--now"]

    assert main([*check, captured_at("af332_1_healthy").isoformat()]) == 0
    assert capsys.readouterr().out == "No findings.\n"
    assert main([*check, "2030-01-01"]) == 1
    assert "WARNING orphan_backfill: shipments_rollup, backfill 22\n" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["create", "never-rerun"])
def test_leaving_out_the_deployment_is_not_blamed_on_the_dag_alone(command, capsys):
    assert main([command, "orders"]) == 2
    assert "in this order: NAME (the deployment), DAG (see" in capsys.readouterr().err


def test_connect_sync_and_check_work_on_a_new_data_folder(product, airflow_db):
    airflow_db.load("af332_2_open")

    assert "Airflow 3.3" in product.succeed("connect", "production", "--database", airflow_db.url)
    assert "not been mirrored" in product.run("check", "production").stderr
    assert product.succeed("sync") == "production: 37 backfills, 14 unresolved findings\n"
    assert comparable(product.findings("production")) == comparable(expected_findings("af332_2_open"))
    assert (product.home / "secret_key").stat().st_mode & 0o077 == 0

    airflow_db.sql("DROP TABLE log")
    assert [product.run(command, "production").returncode for command in ("sync", "check")] == [2, 2]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "required"),
        (["check"], "one of the arguments NAME --database is required"),
        (["check", "staging"], "no deployment named 'staging'"),
        (["check", "postgresql://u:hunter2@db/airflow"], "Put --database before"),
        (["check", "--database", "postgresql://u:hunter2@127.0.0.1:1/airflow"], "refused"),
        (["check", "--database", "sqlite:///a.db", "--now", "yesterday"], "is not a time"),
        (["--database", "postgresql://u:hunter2@db/airflow", "check"], "invalid choice"),
        (["sync"], "No Airflow is connected"),
        (["connect", "production"], "API or database is needed"),
        (
            ["connect", "production", "--database", "postgresql://u:a", "hunter2@db/x"],
            "quote any with spaces",
        ),
        (["connect", "production", "--password-env", "hunter2"], "is not set"),
        (["up", "--port", "70000"], "is not a port"),
    ],
)
def test_errors_are_one_plain_line_with_status_2(db, capsys, words, cause):
    assert main(words) == 2

    output = capsys.readouterr()
    assert cause in output.err and "hunter2" not in output.err
    assert (output.out, output.err.count("\n")) == ("", 1)


def test_manage_py_offers_our_commands_and_djangos(product):
    def manage(*words):
        command = [sys.executable, Path(__file__).parents[3] / "manage.py", *words]
        done = subprocess.run(command, env=product.env, capture_output=True, text=True)
        return done.stdout + done.stderr

    assert "no deployment named" in manage("check", "staging")
    assert "System check identified no issues" in manage("check")
