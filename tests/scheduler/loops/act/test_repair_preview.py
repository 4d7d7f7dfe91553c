from backfills import repairs
from backfills.detectors.facts import MismatchFacts
from backfills.models.action_json import RerunOptions
from scheduler.airflow.api.client import Client
from scheduler.loops.act.repair_preview import preview


def test_a_lost_task_is_previewed_with_the_call_that_is_then_sent(with_tasks, monkeypatch):
    rig, options, sent = with_tasks(days=0, version="3.1.8"), RerunOptions(run_on_latest=True), []
    rig.airflow.breaking = {"load@1"}
    backfill = rig.run_to(rig.launch(to_date="2025-01-01"), "failed")
    facts = MismatchFacts(run_id=backfill.runs.get().dag_run.run_id, task_id="load", outcome="lost")
    finding = backfill.deployment.findings.create(
        dag=backfill.dag, kind="state_mismatch", facts=facts.to_stored(), opened_at=backfill.created_at
    )
    monkeypatch.setattr(Client, "send", lambda client, call: sent.append(str(call)))
    shown = preview(finding, options).calls

    rig.finish(repairs.request_repair(finding, user="admin", options=options))

    assert sent == shown and '"task_ids": ["load"], "include_downstream": true' in shown[0]
