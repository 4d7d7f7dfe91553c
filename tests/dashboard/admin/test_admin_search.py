"""The admin's lists find a row by the names that pages and mail give it."""

from datetime import timedelta

import pytest
from django.contrib import admin
from django.db import connection
from django.urls import reverse

from backfills.models import Action, Backfill, BackfillRun, Dag, DagRun, Deployment, Finding, LogEvent, Plan, TaskTry
from scheduler.loops import prune
from tests.support.alerting import find
from tests.support.fake_airflow import day

RUN_ID = "backfill__2025-01-02T00:00:00+00:00"

pytestmark = pytest.mark.both_databases


def add_backfill(dag, days, **fields):
    """With a row in every table that belongs to a backfill."""
    deployment = Deployment.objects.get_or_create(name="production")[0]
    dag = deployment.dags.get_or_create(name=dag)[0]
    times = {"from_date": day(days[0]), "to_date": day(days[-1]), "created_at": day(100 + days[0])}
    backfill = deployment.backfills.create(dag=dag, max_active_runs=1, **times, **fields)
    for ordinal, date in enumerate(map(day, days), start=1):
        run_id = f"backfill__{date.isoformat()}"
        run = dag.runs.create(run_id=run_id, airflow_id=ordinal, state="success", logical_date=date, run_after=date)
        backfill.runs.create(ordinal=ordinal, logical_date=date, dag_run=run, outcome="success")
        run.tries.create(task_id="load", try_number=ordinal, is_current=True)
        deployment.events.create(airflow_id=run.pk, at=day(100), kind="cleared", dag_id=dag.name, run_id=run_id)
    plan = deployment.plans.create(typed={"dag": dag.name}, created_at=day(100))
    backfill.actions.create(deployment=deployment, dag=dag, plan=plan, kind="launch", finished_at=day(100))
    return backfill


@pytest.fixture
def backfills(db):
    made = {
        "native": add_backfill("billing_daily", [1, 2], pk=3, airflow_id=700, status="failed"),
        "ordered": add_backfill("billing_daily", [3, 4], is_ordered=True, pk=700),
        "longer number": add_backfill("billing_daily", [5, 6], pk=31, airflow_id=3),
        "longer name": add_backfill("billing_daily_eu", [7, 8], pk=800, airflow_id=3, created_by="ada"),
    }
    for backfill, kind in zip(made.values(), ("out_of_order", "ordered_stopped", "stalled", "stalled"), strict=True):
        find(backfill, "It is out of slots, in no order", kind)
    return made


@pytest.fixture
def search(client_as):
    client = client_as("admin")

    def found(model, text, **options):
        url = reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_changelist")
        found.response = client.get(url, {"q": text}, **options)
        return sorted(found.response.context["cl"].result_list, key=lambda row: row.pk)

    found.client = client
    return found


def days(runs):
    return [run.logical_date.day for run in runs]


@pytest.mark.parametrize("which", ["native", "ordered"])
def test_a_backfills_name_finds_it_and_all_that_belongs_to_it(search, backfills, which):
    backfill = backfills[which]
    runs = [place.dag_run for place in backfill.runs.order_by("pk")]
    expected = {
        Dag: [backfill.dag],
        Backfill: [backfill],
        BackfillRun: list(backfill.runs.order_by("pk")),
        DagRun: runs,
        TaskTry: [run.tries.get() for run in runs],
        LogEvent: [LogEvent.objects.get(run_id=run.run_id) for run in runs],
        Finding: [backfill.findings.get()],
        Action: [backfill.actions.get()],
        Plan: [backfill.actions.get().plan],
    }
    assert {model: search(model, str(backfill)) for model in expected} == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#3", ["native"]),
        ("BILLING #3", ["native"]),
        ("[production] Billing_Daily #3:", ["native"]),
        ("Ordered  700", ["ordered"]),
        ("#700", ["ordered"]),
        ("invoices #3", []),
        ("billing_daily", ["native", "longer number", "longer name", "ordered"]),
        ("billing ada", ["longer name"]),
        ("Had failures", ["native"]),
        (RUN_ID, ["native"]),
        ("2025-01-04", ["ordered"]),
    ],
)
def test_backfills(search, backfills, text, expected):
    assert set(search(Backfill, text)) == {backfills[name] for name in expected}


def test_a_run_id_finds_the_run_in_every_list(search, backfills):
    run = DagRun.objects.get(run_id=RUN_ID)
    finding = backfills["native"].findings.get()
    Finding.objects.filter(pk=finding.pk).update(facts={"run_id": RUN_ID})
    expected = {
        DagRun: [run],
        BackfillRun: [run.places.get()],
        TaskTry: [run.tries.get()],
        LogEvent: [LogEvent.objects.get(run_id=RUN_ID)],
        Finding: [finding],
    }
    assert {model: search(model, RUN_ID) for model in expected} == expected


@pytest.mark.parametrize("model", [BackfillRun, DagRun])
def test_a_date_is_read_as_any_page_writes_it(search, backfills, model):
    DagRun.objects.filter(run_id=RUN_ID).update(run_id="by hand")
    texts = ["2025-01-02", "2025-01-02 00:00", "2025-01-02 00:00:00 UTC", "2025-01-02T09:00:00+09:00"]
    texts += ["Jan. 2, 2025, midnight", "2 January 2025", "billing_daily #3 2025-01-02", "2025-01-02 #3"]
    assert {text: days(search(model, text)) for text in texts} == {text: [2] for text in texts}
    assert search(model, "2025-01-02 00:01") == []


def test_a_date_is_in_the_readers_zone_as_the_list_is(search, backfills):
    search.client.cookies["backfillwatch_zone"] = "America/New_York"
    assert days(search(BackfillRun, "Jan. 1, 2025, 7 p.m.")) == days(search(BackfillRun, "2025-01-01 19:00")) == [2]


@pytest.mark.parametrize("zone", ["UTC", "Asia/Seoul", "America/Los_Angeles", 19800])
@pytest.mark.parametrize("step", [timedelta(days=1), timedelta(hours=6)])
def test_dates_are_found_as_sentences_name_them_whatever_the_display_zone(search, db, zone, step):
    search.client.cookies["backfillwatch_zone"] = "America/New_York"
    add_backfill("in_utc", [200], airflow_id=2)
    backfill = add_backfill("orders", list(range(1, 9)), airflow_id=1)
    backfill.dag.stored_definition = {"zone_name": zone}
    backfill.dag.save()
    first = day(28).replace(tzinfo=backfill.dag.zone)
    for run in backfill.runs.all():
        backfill.runs.filter(pk=run.pk).update(logical_date=first + step * (run.ordinal - 1))

    for ordinals in ([2], [1, 2, 3], [3, 4, 5, 6], [1, 2, 5, 7, 8]):
        names = backfill.date_names(ordinals)
        for text in (names.of(ordinals), names.briefly(ordinals), names.of(ordinals).partition(" (")[0]):
            assert [run.ordinal for run in search(BackfillRun, text)] == ordinals, text


def test_a_worded_date_in_the_other_lists(search, backfills):
    search.client.cookies["backfillwatch_zone"] = "America/New_York"
    assert days(search(DagRun, "2 January 2025")) == [2]
    assert days(each.dag_run for each in search(TaskTry, "billing_daily #3 2-3 jan")) == [2]
    assert search(Backfill, "2 January") == [backfills["native"]]
    assert search(Finding, "2 January") == [backfills["native"].findings.get()]
    assert len(search(Plan, "9 April 2025")) == len(search(Plan, "10 April 2025 (UTC)")) == 4


def test_an_unknown_zone_is_named(search, backfills):
    assert search(DagRun, "2 January (Asia/Atlantis)") == [] and "is not a time zone" in search.response.text


def test_the_longest_search_for_dates_is_answered(search, backfills):
    Backfill.objects.update(from_date=day(-9000))
    Dag.objects.filter(name="billing_daily").update(stored_definition={"zone_name": "Asia/Seoul"})
    assert len(search(Finding, " ".join([", ".join(["2 Jan"] * 6)] * 20))) == 4


def test_actions_are_found_by_their_backfill_after_its_deployment_is_removed(search, backfills):
    native, ordered, *_ = (each.actions.get() for each in backfills.values())
    prune.remove(Deployment.objects.get())
    assert search(Action, "billing_daily #3") == [native]
    assert search(Action, "billing_daily #700") == [ordered]
    assert search(Action, "#3") == search(Action, "billing #3") == [native]


@pytest.mark.parametrize("text", ["out_of_order", "Out of order", "billing_daily OUT OF ORDER", "2025-01-02"])
def test_a_finding_is_found_by_its_kind_or_its_backfills_dates(search, backfills, text):
    assert search(Finding, text) == [backfills["native"].findings.get()]


def test_every_list_finds_a_row_by_its_own_heading(search, backfills):
    for model in (Deployment, Dag, Backfill, BackfillRun, DagRun, TaskTry, LogEvent, Finding, Plan, Action):
        row = model.objects.order_by("pk").last()
        assert row in search(model, str(row)), model
    assert days(search(BackfillRun, "billing_daily #31 ordinal 2")) == [6]


def test_odd_text_finds_nothing_and_breaks_nothing(search, backfills):
    texts = [
        "#" + "9" * 30,
        "9" * 30,
        "2025-13-45",
        "0001-01-01 00:00+14:00",
        "31 Foo 2025",
        "31 February",
        "9-2 January 2025 25:61",
        "%",
        "'",
        '"a b" \\',
        "#²",
    ]
    for model in admin.site._registry:
        if model._meta.app_label == "backfills":
            assert [text for text in texts if search(model, text)] == [], model


def test_too_many_words_are_refused_before_any_is_looked_for(search, backfills):
    assert search(DagRun, " ".join(f"word{number}" for number in range(200))) == []
    assert b"Search for at most 20 words" in search.response.content


@pytest.mark.skipif(connection.vendor != "sqlite", reason="PostgreSQL has no such count.")
def test_a_name_costs_the_same_however_many_runs_other_dags_have(search, backfills):
    def steps_taken():
        """SQLite counts the steps of its own programs."""
        steps = []
        connection.connection.set_progress_handler(lambda: steps.append(1), 10)
        try:
            for model in (BackfillRun, DagRun):
                for text in ("billing_daily", "billing_daily #3", "billing_daily ordered 700"):
                    assert search(model, text)
            assert search(TaskTry, "billing_daily #3") and search(LogEvent, "billing_daily #3")
        finally:
            connection.connection.set_progress_handler(None, 0)
        return len(steps)

    other = add_backfill("invoices", [9], pk=900, airflow_id=4)
    before = steps_taken()
    numbers = range(2, 2000)
    runs = DagRun.objects.bulk_create(DagRun(dag=other.dag, run_id=n, airflow_id=n, run_after=day(1)) for n in numbers)
    BackfillRun.objects.bulk_create(BackfillRun(backfill=other, ordinal=run.airflow_id, dag_run=run) for run in runs)
    TaskTry.objects.bulk_create(TaskTry(dag_run=run, try_number=1, is_current=True) for run in runs)
    LogEvent.objects.bulk_create(LogEvent(deployment=other.deployment, airflow_id=n, at=day(1)) for n in numbers)

    assert steps_taken() < before * 1.2
