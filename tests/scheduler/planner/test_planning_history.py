from backfills.models import DagRun, Plan
from tests.support.fake_airflow import day
from tests.support.zoned_airflow import zoned_rig


def test_a_plan_warns_of_purged_dates(fake):
    for number in (2, 3, 4):
        fake.airflow.add_run(day(number))
    fake.sync()
    del fake.airflow.runs[fake.airflow.run_on(day(2)).run_id]

    codes = [warning.code for warning in fake.plan().warning_remarks]

    assert codes == ["purged_successes", "history_may_be_purged"]


def test_a_plan_warns_of_purged_partitions(db, request):
    rig = zoned_rig(request, partitioned=True)
    runs = [rig.airflow.add_partition(day(n), state) for n, state in ((2, "success"), (3, "failed"), (4, "success"))]
    rig.sync()
    for run in runs:
        # Airflow gives a partition's run no logical date.
        DagRun.objects.filter(run_id=run.run_id).update(logical_date=None, partition_key=run.partition_key)
    for run in runs[:2]:
        del rig.airflow.runs[run.run_id]

    told = {warning.code: warning.text for warning in rig.plan().warning_remarks}

    assert told["purged_successes"].startswith("1 date (2025-01-02 00:00 UTC) succeeded before")
    assert "so 1 date (2025-01-01 00:00 UTC) may have run already" in told["history_may_be_purged"]


def test_a_ds_column_plans_that_ds_in_any_zone(db, request):
    rig = zoned_rig(request, zone="Asia/Seoul")
    rig.airflow.expect_a_run_on(day(700))

    plan = rig.plan(mode="ordered", zone="Asia/Seoul", dates="ds\n2025-01-02\n2025-01-05")

    assert [run.period.ds for run in plan.runs] == ["2025-01-02", "2025-01-05"]
    assert [warning.code for warning in plan.warning_remarks] == ["left_out"]


def test_a_stored_plan_whose_list_is_refused_today_opens_with_its_own_dates(fake, admin_client):
    plan = fake.plan(mode="ordered", from_date="", to_date="", dates="2025-01-03")
    Plan.objects.update(typed=plan.typed | {"dates": "Mon 31 Nov 2024\n2025-01-03"}, stored_request={})

    assert Plan.objects.get().request.dates == [(day(3), day(3))]
    assert admin_client.get(f"/plans/{plan.pk}/").status_code == 200
