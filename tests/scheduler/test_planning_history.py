from backfills.models import Plan
from tests.support.fake_airflow import day


def test_a_plan_warns_of_purged_dates(fake):
    for number in (2, 3, 4):
        fake.airflow.add_run(day(number))
    fake.sync()
    del fake.airflow.runs[fake.airflow.run_on(day(2)).run_id]

    codes = [warning.code for warning in fake.plan().warning_remarks]

    assert codes == ["purged_successes", "history_may_be_purged"]


def test_a_stored_plan_whose_list_is_refused_today_opens_with_its_own_dates(fake, admin_client):
    plan = fake.plan(mode="ordered", from_date="", to_date="", dates="2025-01-03")
    Plan.objects.update(typed=plan.typed | {"dates": "Mon 31 Nov 2024\n2025-01-03"})

    assert Plan.objects.get().request.dates == [(day(3), day(3))]
    assert admin_client.get(f"/plans/{plan.pk}/").status_code == 200
