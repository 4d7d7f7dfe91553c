from django.urls import reverse

from backfills import repairs
from backfills.progress import failures
from scheduler.loops import errors
from scheduler.loops.act import repair_preview
from tests.support.fake_airflow import day
from tests.support.pages import page, words
from tests.support.rig import outcomes


def finding_of(loops, backfill, kind, **fields):
    found = backfill.findings.filter(kind=kind, **fields)
    loops.until(kind, found.exists)
    return found.get()


def repair(loops, finding):
    action = loops.finish(repairs.request_repair(finding, user="admin"))
    assert action.state == "done", action.message
    loops.until("the cure", lambda: finding.refresh_from_db() or finding.resolved_at)


def test_stranded_runs(airflow, loops):
    backfill = loops.launch(dag="stranded", from_date="2025-01-01", to_date="2025-01-04", conf='{"region": "us"}')
    airflow.client.control_backfill(backfill.airflow_id, "cancel")
    for place in backfill.runs.filter(ordinal__in=[2, 3]):
        airflow.client.clear("stranded", place.dag_run.run_id)
    airflow.unpause("stranded")

    repair(loops, finding_of(loops, backfill, "stranded_runs", facts__ordinals=[2, 3]))

    rerun = loops.run_to(backfill.dag.backfills.latest("pk"), "success")
    assert sorted(airflow.executed("stranded")) == ["2025-01-02", "2025-01-03"]
    assert rerun.conf == backfill.conf


def test_a_task_lost_to_a_mismatch(airflow, loops):
    airflow.unpause("lost_task")
    backfill = loops.run_to(loops.launch(dag="lost_task", from_date="2025-01-01", to_date="2025-01-01"), "failed")
    finding = finding_of(loops, backfill, "state_mismatch", severity="critical")
    assert failures.groups(backfill) == [("load", failures.MISMATCH, [1])]

    repair(loops, finding)

    loops.run_to(backfill, "success")
    tries = airflow.sql("SELECT task_id, state FROM task_instance WHERE dag_id = 'lost_task' ORDER BY try_number")
    assert dict(tries) == {"load": "success", "publish": "success"}
    assert failures.retries(backfill) == (0, 1)


def test_out_of_order(airflow, loops):
    backfill = loops.launch(dag="jumped", from_date="2025-01-01", to_date="2025-01-04", max_active_runs="1")
    with airflow.connect() as second_scheduler:
        second_scheduler.execute(
            "SELECT 1 FROM dag_run WHERE dag_id = 'jumped' AND logical_date = %s FOR UPDATE", [day(2)]
        )
        airflow.unpause("jumped")
        finding = finding_of(loops, backfill, "out_of_order")
        assert "finish first" in repair_preview.preview(finding).refusal
    loops.until("Airflow to close it", lambda: backfill.refresh_from_db() or backfill.completed_at)
    finding.refresh_from_db()

    repair(loops, finding)

    runs = airflow.sql("SELECT logical_date, clear_number FROM dag_run WHERE dag_id = 'jumped' ORDER BY start_date")
    assert [(run.logical_date.day, run.clear_number) for run in runs] == [(1, 0), (2, 1), (3, 1), (4, 1)]


def test_failures_are_grouped_by_their_real_logs_and_retried_as_a_group(airflow, loops, admin_client):
    switches = [airflow.failure_switch("grouped", f"2025-01-0{number}") for number in (1, 3)]
    for switch in switches:
        switch.touch()
    airflow.unpause("grouped")
    backfill = loops.run_to(loops.launch(dag="grouped", from_date="2025-01-01", to_date="2025-01-03"), "failed")
    url = reverse("backfill", args=[backfill.pk])
    assert errors.due_ids() and "reading the logs" in page(admin_client, url)

    errors.catch_up(loops.deployment)

    told = "2 runs load, ValueError: source partition missing: s3://lake/grouped/&lt;date&gt;"
    assert told in words(page(admin_client, url))
    for switch in switches:
        switch.unlink()
    admin_client.post(f"{url}retry/", {"pick": "1,3"})
    loops.run_to(backfill, "success")
    assert failures.retries(backfill) == (2, 0)


def test_conf_drift_is_flagged_in_the_releases_that_have_it(airflow, loops):
    dates = {"dag": "drifting", "from_date": "2025-01-01", "to_date": "2025-01-02", "reprocess": "failed"}
    airflow.client.control_backfill(loops.launch(conf='{"region": "eu"}', **dates).airflow_id, "cancel")

    backfill = loops.launch(conf='{"region": "us"}', **dates)

    has_drifted = airflow.client.runs("drifting")[0].conf == {"region": "eu"}
    assert has_drifted != airflow.client.dag("drifting").reprocess_replaces_conf
    assert [finding.summary for finding in backfill.findings.all()] == ["2 re-runs kept the old conf"] * has_drifted


def test_mixed_dag_versions_are_shown(airflow, loops, admin_client):
    backfill = loops.launch(dag="changing", from_date="2024-01-01", to_date="2024-01-02")
    with airflow.connect() as hold:
        hold.execute("SELECT 1 FROM dag_run WHERE dag_id = 'changing' AND logical_date = '2024-01-02Z' FOR UPDATE")
        airflow.unpause("changing")
        loops.until("the first run", lambda: outcomes(backfill)[0] == "success")
        versions = len(airflow.sql("SELECT 1 FROM dag_version WHERE dag_id = 'changing'"))
        airflow.switch("edit")
        loops.until(
            "the edit", lambda: len(airflow.sql("SELECT 1 FROM dag_version WHERE dag_id = 'changing'")) > versions
        )
    loops.run_to(backfill, "success")
    airflow.client.set_dag_paused("changing", True)

    text = words(page(admin_client, reverse("backfill", args=[backfill.pk])))
    assert f"Version {versions}: 1 run, 1 January 2024. Version {versions + 1}: 1 run, 2 January 2024." in text
