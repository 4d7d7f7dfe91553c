"""Rows of Airflow's log whose meaning depends on the request that they hold."""

import json
from types import SimpleNamespace

import pytest

from scheduler.airflow import events
from tests.support.fake_airflow import day


@pytest.mark.parametrize(
    ("event", "request_", "kinds"),
    [
        ("patch_dags", {"is_paused": True}, ["dag_paused"]),
        ("patch_dags", {"scheduling_state": "active"}, ["dag_resumed"]),
        ("clear_dag_run_partitions", {"clear_task_instances": True, "dry_run": False}, ["cleared"]),
        ("clear_dag_run_partitions", {"clear_task_instances": True}, []),
        ("clear_dag_run_partitions", {"dry_run": False}, []),
    ],
)
def test_what_a_request_did(event, request_, kinds):
    unset = dict.fromkeys(("dag_id", "run_id", "task_id", "map_index", "try_number", "owner"))
    row = SimpleNamespace(id=1, dttm=day(1), event=event, extra=json.dumps(request_), **unset)
    assert [each.kind for each in events.parse(row)] == kinds
