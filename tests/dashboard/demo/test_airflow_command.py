import os
import subprocess

from dashboard.demo.local_airflow import LocalAirflow
from dashboard.demo.startup import DAGS, write_command


def test_the_demos_airflow_command_ignores_a_real_airflows_settings(tmp_path):
    stand_in = tmp_path / "venv/bin/airflow"
    stand_in.parent.mkdir(parents=True)
    stand_in.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\nenv\n')
    stand_in.chmod(0o700)
    airflow = LocalAirflow(None, tmp_path / "my demo", DAGS, venv=tmp_path / "venv")

    shell = os.environ | {"AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": "real", "AIRFLOW_CONFIG": "real"}
    lines = subprocess.check_output([write_command(airflow), "pools", "a b"], env=shell, text=True).splitlines()

    assert lines[:2] == ["pools", "a b"]
    assert f"AIRFLOW__DATABASE__SQL_ALCHEMY_CONN={airflow.database_url}" in lines
    assert not [line for line in lines if line.endswith("=real")]
