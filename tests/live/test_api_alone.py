from tests.support.real_airflow import LiveLoops


def test_creating_by_the_api_alone(airflow):
    by_api = LiveLoops(airflow, by_api=True)
    dates = {"from_date": "2024-01-01", "to_date": "2024-01-03"}
    for dag in ("api_native", "api_ordered"):
        airflow.unpause(dag)

    native = by_api.launch(dag="api_native", direction="reverse", **dates)
    ordered = by_api.launch(dag="api_ordered", mode="ordered", max_active_runs="1", **dates)

    source = "airflow" if airflow.release >= (3, 4) else "plan"
    assert by_api.run_to(native, "success").order_source == source and native.is_reversed
    by_api.run_to(ordered, "success")
    assert list(ordered.runs.order_by("start_date").values_list("ordinal", flat=True)) == [1, 2, 3]
    mirrored = ordered.runs.filter(dag_run__state="success")
    by_api.until("the mirror to have its runs", lambda: mirrored.count() == 3)


def test_the_backfill_of_a_deleted_dag_is_removed(airflow):
    by_api = LiveLoops(airflow, by_api=True)
    backfill = by_api.launch(dag="api_deleted", from_date="2024-01-01", to_date="2024-01-02")

    airflow.client.api.call("DELETE", "/dags/api_deleted")

    assert not by_api.run_to(backfill, "removed").read_due
