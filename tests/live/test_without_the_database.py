"""One Airflow, mirrored by its database and by its API alone."""

from backfills import repairs
from scheduler.airflow.api.client import CreateBackfill
from tests.support.fake_airflow import day
from tests.support.mirroring import comparable
from tests.support.real_airflow import LiveLoops
from tests.support.rig import outcomes
from tests.support.waiting import wait_for


def picture(loops):
    backfills = loops.deployment.backfills.of_origin("native").filter(dag__name__startswith="both_")
    return {
        (backfill.dag.name, backfill.airflow_id): (
            list(backfill.runs.order_by("ordinal").values_list("logical_date", "outcome", "skip_reason")),
            comparable(finding.as_json() for finding in backfill.findings.all()),
        )
        for backfill in backfills
    }


def test_both_give_the_same_backfills_outcomes_and_findings(airflow, loops):
    client, watching = airflow.client, LiveLoops(airflow, "watching", by_api=True)

    def until(what, probe):
        loops.until(what, lambda: watching.sync() or probe())

    def create(dag, first, last, reprocess="none", **options):
        return client.create_backfill(CreateBackfill(f"both_{dag}", day(first), day(last), reprocess, **options))

    stranded = create("cancelled", 1, 4)
    client.control_backfill(stranded.airflow_id, "cancel")
    client.clear("both_cancelled", client.runs("both_cancelled", day(2), day(2))[0].run_id)
    first = [
        create("forward", 2, 4),
        create("reverse", 1, 4, is_reversed=True),
        create("mismatch", 1, 1),
        create("jumped", 1, 3),
    ]
    with airflow.connect() as second_scheduler:
        second_scheduler.execute(
            "SELECT 1 FROM dag_run WHERE dag_id = 'both_jumped' AND logical_date = %s FOR UPDATE", [day(1)]
        )
        for dag in ("forward", "reverse", "mismatch", "jumped", "cancelled"):
            airflow.unpause(f"both_{dag}")
        until("the jump", lambda: len(client.runs("both_jumped", states=["success"])) == 2)
    until("Airflow to close them", lambda: all(client.backfill(each.airflow_id).is_closed for each in first))
    skipping, reprocessing = create("forward", 1, 5), create("reverse", 2, 3, "completed")
    until(
        "their runs",
        lambda: not any(client.runs(f"both_{dag}", states=["queued", "running"]) for dag in ("forward", "reverse")),
    )

    latecomer = LiveLoops(airflow, "latecomer", by_api=True)
    for by_api in (watching, latecomer):
        try:
            wait_for(
                "the mirrors to agree",
                lambda api=by_api: (loops.sync(), api.sync(), picture(api) == picture(loops))[-1],
                30,
            )
        finally:
            assert picture(by_api) == picture(loops)
    mirrored = latecomer.deployment.backfills
    assert outcomes(mirrored.get(airflow_id=skipping.airflow_id)) == ["success", *["skipped"] * 3, "success"]
    assert outcomes(mirrored.get(airflow_id=first[1].airflow_id)) == ["success", "taken_over", "taken_over", "success"]
    assert outcomes(mirrored.get(airflow_id=reprocessing.airflow_id)) == ["success"] * 2
    findings = latecomer.deployment.findings.filter(dag__name__startswith="both_")
    assert sorted(findings.values_list("kind", flat=True)) == ["out_of_order", "state_mismatch", "stranded_runs"]

    # What earlier tests left in this Airflow raises no alarm by the API that the database does not.
    def alarms(deployment):
        return set(deployment.findings.exclude(kind="stalled").values_list("kind", "dag__name", "backfill__airflow_id"))

    assert alarms(latecomer.deployment) <= alarms(loops.deployment)

    for finding in findings.exclude(kind="out_of_order"):
        action = latecomer.finish(repairs.request_repair(finding, user="admin"))
        assert action.state == "done", action.message
        latecomer.until("the cure", lambda each=finding: each.refresh_from_db() or each.resolved_at)
