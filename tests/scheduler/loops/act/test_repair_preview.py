import json
from unittest.mock import Mock

from backfills.detectors.facts import MismatchFacts
from scheduler.airflow.api.client import Client
from scheduler.loops.act.repair_preview import preview


def test_a_lost_task_is_previewed_with_the_route_and_body_that_the_client_sends(fake):
    backfill, api = fake.launch(), Mock()
    facts = MismatchFacts(run_id="manual__1", task_id="load", map_index=2, outcome="lost")
    finding = backfill.deployment.findings.create(
        dag=backfill.dag, kind="state_mismatch", facts=facts.to_stored(), opened_at=backfill.created_at
    )

    Client(api).clear_task("orders", "manual__1", "load", 2)

    body = {"dag_run_id": "manual__1", "task_ids": [["load", 2]], "include_downstream": True}
    body |= {"only_failed": False, "reset_dag_runs": True, "dry_run": False}
    api.call.assert_called_once_with("POST", "/dags/orders/clearTaskInstances", json=body)
    assert preview(finding).calls == [f"POST /dags/orders/clearTaskInstances {json.dumps(body)}"]
