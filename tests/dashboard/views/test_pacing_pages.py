"""A backfill's pace and its estimate as people and programs meet them."""

import json
from datetime import timedelta

import pytest
from django.utils import timezone

from backfills.models import Backfill, Plan
from dashboard.cli.entry import main
from scheduler.loops import plan as plan_loop
from tests.support.fake_airflow import day
from tests.support.pages import words

DATES = {"dag": "orders", "from_date": "2025-01-01", "to_date": "2025-01-05"}


def stored():
    return Backfill.objects.latest("pk")


class TestPages:
    def test_the_form_refuses_a_wrong_window_beside_its_field_and_plans_a_right_one(self, with_tasks, client_as):
        with_tasks(days=5, dag={"max_active_runs": 4})
        browser, typed = client_as("operator"), DATES | {"mode": "auto", "reprocess": "completed", "zone": "Asia/Seoul"}
        refused = browser.post("/backfills/new/", typed | {"window": "<nights>"}).text
        assert 'id="pacing" open' in refused and "&lt;nights&gt;&#x27; is not a window. Write it like" in refused

        address = browser.post("/backfills/new/", typed | {"window": "22-6"})["Location"]
        plan_loop.step(Plan.objects.get().pk)
        shown = words(browser.get(address).text)
        assert "Dates are released only Mon-Sun 22:00-06:00 Asia/Seoul." in shown and "task-hours." in shown
        assert (Plan.objects.get().request.cap, Plan.objects.get().request.mode) == (4, "ordered")

    def test_the_pace_is_changed_while_it_runs_and_a_start_that_has_passed_is_no_fault(
        self, fake, client_as, time_machine
    ):
        backfill = fake.launch(start_at=(timezone.now() + timedelta(hours=1)).isoformat(), try_first="1")
        time_machine.move_to(timezone.now() + timedelta(hours=2))
        browser, address = client_as("operator"), f"/backfills/{backfill.pk}/"
        fake.until("the trial", lambda: "1 of 1 date succeeded." in browser.get(address).text)
        typed = browser.get(f"{address}set_pace/").context["form"].initial
        assert "is not a failure rate" in browser.post(f"{address}set_pace/", typed | {"stop_rate": "x"}).text

        assert browser.post(f"{address}set_pace/", typed | {"try_first": "3"}).status_code == 302
        fake.until("more", lambda: "3 of 3 dates succeeded." in browser.get(address).text)
        assert "Continue" in browser.get(address).text and "Continue<" not in client_as("viewer").get(address).text
        browser.post(f"{address}continue/")
        fake.run_to(backfill, "success")

    def test_cancel_lists_what_stop_now_would_kill(self, with_tasks, client_as):
        rig = with_tasks()
        rig.failing = None
        backfill = rig.launch(mode="ordered", reprocess="completed", max_active_runs="1")
        rig.airflow.start(run := rig.airflow.run_on(day(1)))
        run.instances["extract"].state = "running"
        rig.turn()
        shown = client_as("operator").get(f"/backfills/{backfill.pk}/cancel/").text

        assert "orders, 1 January 2025: task extract" in shown and f'/backfills/{backfill.pk}/stop/"' in shown

    def test_a_queued_launch_is_on_the_overview(self, fake, client_as):
        fake.launch(max_active_runs="1")
        fake.request_launch(reprocess="completed", queue="yes")
        fake.work()

        assert "Queued behind backfill #1 of orders. Leave the queue" in words(client_as("operator").get("/").text)


class TestPlans:
    def test_a_cap_above_the_dags_own_is_a_warning_for_a_native_backfill_only(self, fake):
        fake.airflow.dag["max_active_runs"] = 2
        plan = fake.plan()
        (warning,) = plan.warning_remarks

        assert plan.request.cap == 10 and "A native backfill ignores that, so up to 5 runs" in warning.text
        assert fake.plan(**warning.offer).warnings == []

    def test_it_says_what_the_scheduler_will_do_besides_or_that_it_cannot_tell(self, fake):
        assert fake.plan().besides == "The scheduler starts no other run of this DAG because of it."
        fake.airflow.dag |= {"is_paused": True, "next_dagrun_logical_date": day(40)}
        assert fake.plan().besides == "Unpausing the DAG for it also runs its latest period."

        fake.airflow.timetable = {"__type": "plugins.Workdays", "__var": {}}
        fake.sync()
        plan = fake.plan()
        assert "cannot be told" in plan.besides and "may_start_schedule" in [each.code for each in plan.warning_remarks]


def test_the_api(with_tasks, api):
    rig = with_tasks(days=5)
    asked = {"deployment": "production", "dag_id": "orders", "from_date": "2025-01-01", "to_date": "2025-01-05"}
    assert "is in the past" in api.post("/plans", asked | {"start_at": "2025-01-01"}, expect=422)["message"]
    plan_loop.step(
        pk := api.post("/plans", asked | {"reprocess": "completed", "try_first": 1, "stop_rate": "50%"})["id"]
    )
    plan = api.get(f"/plans/{pk}")
    assert plan["estimate"]["low_seconds"] < plan["estimated_seconds"] < plan["estimate"]["high_seconds"]

    api.post(f"/plans/{pk}/launch")
    rig.turn()
    address = f"/backfills/{rig.run_to(stored(), 'waiting').pk}"
    assert api.get(address)["trial"][0] == "1 of 1 date succeeded."
    api.post(f"{address}/set_pace", {"yield_to_schedule": True})
    rig.turn()
    api.post(f"{address}/continue")
    rig.turn()
    pace = api.get(address)["pace"]
    assert (pace["try_first"], pace["yield_to_schedule"], pace["stop_rate"]) == (0, True, "50% of the last 20")
    assert "nothing to continue" in api.post(f"{address}/continue", expect=409)["message"]
    assert api.post(f"{address}/cancel", {"stop_running": True})["kind"] == "stop"


class TestCommands:
    @pytest.fixture
    def run(self, fake, capsys, monkeypatch):
        monkeypatch.setattr("dashboard.cli.startup.start_django", lambda: None)

        def command(line, *more, status=0):
            assert main([*line.split(), *more]) == status
            return "".join(capsys.readouterr())

        return command

    def test_create_pace_continue_and_cancel(self, fake, run):
        create = "create production orders --from 2025-01-01 --to 2025-01-05"
        assert "--window is empty. Write it like" in run(f"{create} --window", " ", status=2)
        assert json.loads(run(f"{create} --yield-to-schedule --dry-run --format json"))["mode"] == "ordered"
        assert "Pace: It tries 2 dates first, and then asks." in run(f"{create} --try-first 2 --yes")
        fake.turn()
        pk = fake.run_to(stored(), "waiting").pk
        assert "use --queue" in run(f"{create} --reprocess completed --yes", status=2)

        assert "released only Sat-Sun Europe/Berlin" in run(f"pace {pk} --window Sat-Sun --timezone Europe/Berlin")
        fake.turn()
        assert "released only" not in run(f"pace {pk} --window none")
        assert "2 of 2 dates succeeded." in run(f"continue {pk}")
        fake.turn()
        refused = run(f"cancel {pk} --stop-running", status=2)
        assert "orders, 3 January 2025" in refused and "Add --yes" in refused
        run(f"cancel {pk} --stop-running --yes")
        fake.run_to(stored(), "cancelled")
