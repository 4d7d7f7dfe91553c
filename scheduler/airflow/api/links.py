"""Addresses of pages in Airflow's own UI. They are the same from 3.0 to 3.4."""

from urllib.parse import quote


def backfills_page(base_url: str, dag_id: str) -> str:
    return f"{base_url}/dags/{quote(dag_id, safe='')}/backfills"


def run_page(base_url: str, dag_id: str, run_id: str) -> str:
    return f"{base_url}/dags/{quote(dag_id, safe='')}/runs/{quote(run_id, safe='')}"


def task_page(base_url: str, dag_id: str, run_id: str, task_id: str) -> str:
    return f"{run_page(base_url, dag_id, run_id)}/tasks/{quote(task_id, safe='')}"
