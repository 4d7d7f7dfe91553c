import json
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from backfills.planning.facts import Period
from backfills.progress import coverage
from scheduler.airflow.api import client
from tests.support.browser import signed_in_page
from tests.support.fake_airflow import day
from tests.support.rig import outcomes
from tests.support.waiting import wait_for

JANUARY = {"from_date": "2025-01-01", "to_date": "2025-01-03"}


def test_each_blocker_leaves_nothing_behind_and_a_valid_request_then_succeeds(airflow, loops):
    airflow.client.trigger("blockers", "done", Period(day(40)), {})
    airflow.client.mark("blockers", "done", "success")
    airflow.switch("remove_vanishing")
    cases = [
        ("reversed_range", {"from_date": "2025-02-01"}),
        ("future_range", {"from_date": "2999-01-01", "to_date": "2999-01-02"}),
        ("no_ticks", {"from_date": "2025-01-01 01:00", "to_date": "2025-01-01 02:00"}),
        ("nothing_to_run", {"from_date": "2025-02-09", "to_date": "2025-02-09"}),
        ("unknown_dag", {"dag": "blocker"}),
        ("unscheduled_dag", {"dag": "unscheduled"}),
        ("unscheduled_dag", {"dag": "consumer"}),
        ("past_in_reverse", {"dag": "on_the_past", "direction": "reverse", "reprocess": "failed"}),
        ("past_without_reprocess", {"dag": "on_the_past"}),
        ("bad_conf", {"conf": '{"size": "big"}'}),
        ("bad_max_active_runs", {"max_active_runs": "0"}),
        ("too_many_runs", {"dag": "every_minute", "from_date": "2024-01-01"}),
    ]
    if airflow.client.dag("no_backfills"):
        cases.append(("backfill_not_allowed", {"dag": "no_backfills"}))
    cases.append(("stale_dag", {"dag": "vanishing"}))  # Last, since Airflow takes a while to notice.
    before = airflow.sql("SELECT * FROM backfill ORDER BY id")

    for number, (code, typed) in enumerate(cases, start=1):
        if code == "stale_dag":
            airflow.switch("remove_vanishing")  # A parse that closely follows the one before makes nothing stale.
            wait_for("the DAG to go stale", lambda: airflow.client.dag("vanishing").is_stale, seconds=240)
        assert [each.code for each in loops.blockers(**{"dag": "blockers", **JANUARY, **typed})] == [code]
        assert [row.id for row in airflow.sql("SELECT id FROM backfill ORDER BY id")] == [row.id for row in before]

        valid = loops.launch(dag="blockers", from_date=f"2024-01-{number}", to_date=f"2024-01-{number}")
        assert [each.code for each in loops.blockers(dag="blockers", **JANUARY)] == ["open_backfill"]
        airflow.client.control_backfill(valid.airflow_id, "cancel")
        before = airflow.sql("SELECT * FROM backfill ORDER BY id")


def test_warnings_that_depend_on_what_airflow_reports(airflow, loops):
    downstream = loops.plan(dag="producer", **JANUARY).warning_remarks
    assert [each.code for each in downstream] == ["dag_paused", "triggers_downstream"]
    assert "consumer" in downstream[1].text

    anchor = airflow.client.dag("zone_delta").next_date
    typed = {"dag": "zone_delta", "from_date": "2023-01-01 07:13:01", "to_date": "2023-01-04"}
    (misaligned,) = (each for each in loops.plan(**typed).warning_remarks if each.code == "misaligned")
    aligned = loops.plan(**typed | misaligned.offer)
    assert {run.period.date.time() for run in aligned.runs} == {anchor.time()}
    assert "misaligned" not in [each.code for each in aligned.warning_remarks]


def test_the_choice_of_dag_version_works_or_is_refused_with_the_reason(airflow, loops):
    typed = {"dag": "versioned", "run_on_latest": "yes", **JANUARY}
    if airflow.client.dag("versioned").airflow_version < (3, 1):
        (blocker,) = loops.blockers(**typed)
        assert blocker.code == "no_run_on_latest" and "Airflow 3.0 cannot" in blocker.text
    else:
        airflow.client.control_backfill(loops.launch(**typed).airflow_id, "cancel")


def test_a_launch_that_times_out_is_adopted(airflow, loops, monkeypatch):
    monkeypatch.setattr(client, "CREATE_TIMEOUT_SECONDS", 0.05)

    backfill = loops.launch(dag="lost_answer", from_date="2024-01-01", to_date="2024-04-09")

    assert backfill.total == 100 and len(airflow.client.backfills("lost_answer")) == 1
    assert "adopted" in backfill.actions.get().steps[-1]["text"]


def test_marking_200_dates_makes_catch_up_pass_over_them(airflow, loops):
    dag = loops.deployment.dags.get(name="catching_up")
    first = datetime(2024, 1, 1, tzinfo=UTC)
    assert coverage.catchup_backlog(dag, datetime.now(UTC))[:2] == (first, 203)
    typed = {"dag": "catching_up", "mode": "mark_success", "to_date": "2024-07-18"}
    assert [each.code for each in loops.blockers(from_date="2024-01-02", **typed)] == ["catchup_loses_dates"]

    backfill = loops.launch(from_date="2024-01-01", **typed)
    airflow.unpause("catching_up")

    def has_caught_up():
        states = [period.state for period in coverage.coverage(dag, first, first.replace(year=2025), datetime.now(UTC))]
        return states == ["marked_success"] * 200 + ["success"] * 3

    loops.until("catch-up", has_caught_up)
    assert sorted(airflow.executed("catching_up")) == ["2024-07-19", "2024-07-20", "2024-07-21"]
    assert backfill.total == 200


def test_pause_resume_cancel_and_rerun_by_stretches(airflow, loops):
    backfill = loops.launch(dag="controlled", from_date="2025-01-01", to_date="2025-01-04", conf='{"region": "us"}')
    for kind, is_paused in (("pause", True), ("resume", False), ("cancel", True)):
        assert loops.finish(loops.control(backfill, kind)).state == "done"
        assert airflow.client.backfill(backfill.airflow_id).is_paused == is_paused
    loops.run_to(backfill, "cancelled")
    airflow.unpause("controlled")

    assert loops.finish(loops.control(backfill, "retry", ordinals=[1, 3, 4])).state == "done"

    loops.run_to(backfill.dag.backfills.latest("pk"), "success")
    assert sorted(airflow.executed("controlled")) == ["2025-01-01", "2025-01-03", "2025-01-04"]
    assert outcomes(backfill) == ["taken_over", "cancelled", "taken_over", "taken_over"]
    assert airflow.client.run("controlled", backfill.runs.get(ordinal=3).dag_run.run_id).conf == {"region": "us"}


@pytest.mark.servers
def test_from_the_form_to_a_finished_grid(airflow, product):
    airflow.unpause("from_the_form")
    airflow.failure_switch("from_the_form", "2025-01-02").touch()
    airflow.connect_product(product.up())
    product.succeed("sync")
    with signed_in_page(product.url) as page:
        page.get_by_role("link", name="New backfill").click()
        page.get_by_label("DAG", exact=True).fill("from_the_form")
        page.get_by_label("From", exact=True).fill("05/06/2025")
        expect(page.get_by_label("region")).to_have_value('"eu"')
        page.get_by_label("To", exact=True).fill("3 Jan 2025")
        page.get_by_text("Raw JSON").click()
        page.get_by_label("Conf").fill('{"region": "asia"}')
        page.get_by_role("button", name="Preview the plan").click()
        expect(page.locator("#id_from_date_error")).to_contain_text("is ambiguous")

        page.get_by_label("From", exact=True).fill("2025/01/01")
        page.get_by_role("button", name="Preview the plan").click()
        expect(page.locator("#id_conf_error")).to_contain_text("'asia' is not one of")

        page.get_by_label("Conf").fill("")
        page.get_by_label("region").select_option(label="us")
        page.get_by_role("button", name="Preview the plan").click()
        expect(page.locator(".grid .create")).to_have_count(3)
        page.get_by_role("button", name="Launch 3 runs").dblclick()
        expect(page.locator("#grid .success")).to_have_count(2)

        page.locator("#grid .failed").click(modifiers=["Shift"])
        airflow.failure_switch("from_the_form", "2025-01-02").unlink()
        page.get_by_role("link", name="Retry 1 selected").click()
        page.get_by_role("button", name="Retry").click()
        expect(page.locator("#grid .success")).to_have_count(3)

        page.get_by_role("link", name="DAG", exact=True).click()
        for date in ("2025-03-04", "2025-06-01"):
            page.locator(f"#day-{date}").check()
        with page.expect_response(lambda response: response.status == 200):
            product.succeed("connect", "production")  # Makes the page update itself.
        page.get_by_role("link", name="Later").click()
        expect(page.locator("#day-2025-03-04")).to_have_count(0)
        page.get_by_role("button", name="Backfill the chosen days").click()
        expect(page.get_by_label("List of dates")).to_have_value("2025-03-04, 2025-06-01")

    assert len(airflow.client.backfills("from_the_form")) == 1
    assert airflow.client.runs("from_the_form", day(1), day(1))[0].conf == {"region": "us"}
    assert sorted(airflow.executed("from_the_form")) == ["2025-01-01", "2025-01-02", "2025-01-02", "2025-01-03"]


def test_the_create_command(airflow, product):
    airflow.connect_product(product)
    create = ("create", "production", "producer", "--from", "2025-01-01", "--to", "3 Jan 2025")

    assert "3 create: 2025-01-01 00:00 UTC to 2025-01-03 00:00 UTC" in product.succeed(*create, "--dry-run")
    assert "Add --yes" in product.run(*create).stderr
    accepted = json.loads(product.succeed(*create, "--yes", "--format", "json"))

    assert accepted["counts"] == {"create": 3, "rerun": 0, "skip": 0} and accepted["action_id"]
    product.up()
    assert len(wait_for("the launch", lambda: airflow.client.backfills("producer"))) == 1
