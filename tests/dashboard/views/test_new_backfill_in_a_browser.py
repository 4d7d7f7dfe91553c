"""What the New backfill form's script does, and that of the calendar which leads to it."""

from contextlib import closing

import pytest
from django.db import connection
from playwright.sync_api import expect

from backfills.models import Plan
from backfills.planning.definition import Definition
from backfills.planning.timetable import Timetable
from tests.support.browser import signed_in_page
from tests.support.fake_airflow import day
from tests.support.fake_tasks import REPORT
from tests.support.people import make_user
from tests.support.zoned_airflow import zoned_rig

pytestmark = pytest.mark.servers


@pytest.fixture
def rig(request, transactional_db):
    make_user("admin")
    rig = zoned_rig(request, zone="Asia/Seoul")
    rig.deployment.dags.create(name="invoices", is_stale=False, stored_definition={"zone_name": "Europe/Berlin"})
    return rig


@pytest.fixture
def open_page(live_server, rig, monkeypatch):
    # Playwright runs an event loop in this thread, which Django takes for async code.
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
    return lambda: signed_in_page(live_server.url)


def choose_dag(page, name, zone):
    page.get_by_label("DAG", exact=True).fill(name)
    page.keyboard.press("Tab")
    expect(page.locator("#dag-details")).to_contain_text(zone)


def test_the_zone_follows_the_dag_until_one_is_typed(open_page):
    with open_page() as page:
        page.goto("/backfills/new/")
        zone = page.get_by_label("Time zone", exact=True)
        for name, its_zone in (("orders", "Asia/Seoul"), ("invoices", "Europe/Berlin")):
            choose_dag(page, name, its_zone)
            expect(zone).to_have_value(its_zone)

        zone.fill("Europe/Berlin")
        page.get_by_role("button", name="Preview the plan").click()
        expect(page.locator("#id_from_date_error")).to_contain_text("Enter a date")
        choose_dag(page, "orders", "Asia/Seoul")

        expect(zone).to_have_value("Europe/Berlin")


def test_the_first_blocker_is_in_sight_and_its_field_has_the_focus(open_page):
    with open_page() as page:
        page.set_viewport_size({"width": 390, "height": 600})
        page.goto("/backfills/new/?dag=orders&from_date=2025-01-01&to_date=2025-01-02&conf={")
        page.get_by_role("button", name="Preview the plan").click()

        expect(page.locator("#id_conf_error p")).to_be_in_viewport(ratio=1)
        expect(page.get_by_label("Conf")).to_be_focused()


def test_an_offer_keeps_later_edits_and_enter_takes_no_offer(open_page, rig):
    rig.airflow.add_run(day(1).replace(hour=15), "failed")
    blocked = rig.plan(from_date="2025-01-02", to_date="2025-01-02", zone="Asia/Seoul")
    with open_page() as page, closing(connection):
        for note, send in (
            ("by Enter", lambda: page.keyboard.press("Enter")),
            ("by the offer", page.get_by_role("button", name="Use failed").click),
        ):
            page.goto(f"/plans/{blocked.pk}/")
            expect(page.get_by_label("Reprocess")).to_be_focused()
            page.get_by_label("Note").fill(note)
            send()
            page.wait_for_url("**/plans/*/")

    sent = [(plan.typed["note"], plan.typed.get("reprocess")) for plan in Plan.objects.order_by("pk")[1:]]
    assert sent == [("by Enter", None), ("by the offer", "failed")]


def test_the_tasks_params_and_kinds_follow_the_dag_and_the_result_follows_each_tick(open_page, rig):
    tasks = [{"task_id": name, "downstream": REPORT[name]} for name in REPORT]
    definition = {"zone_name": "UTC", "tasks": tasks, "catchup": True, "params": {"limit": {"default": 5}}}
    rig.deployment.dags.create(name="sales", is_stale=False, stored_definition=definition)
    with open_page() as page:
        page.goto("/backfills/new/")
        choose_dag(page, "sales", "UTC")
        expect(page.get_by_label("limit")).to_have_value("5")
        expect(page.locator("#mode-sentence")).to_contain_text("a native backfill")

        page.get_by_text("Only some tasks").click()
        for label in ("Run transform", "With all that is downstream of them", "Leave out notify"):
            page.get_by_label(label).check()

        results = ["kept as it is", "runs", "runs as downstream", "left out"]
        expect(page.locator("[data-task] td:last-child")).to_have_text(results)
        expect(page.locator("#mode-sentence")).to_contain_text("an ordered backfill")
        page.get_by_text("Choose the kind yourself").click()
        expect(page.locator("#marking")).to_be_visible()

        choose_dag(page, "invoices", "Europe/Berlin")
        expect(page.locator("[data-task], [name='param.limit']")).to_have_count(0)
        expect(page.locator("#marking")).to_be_hidden()
        expect(page.locator("#mode-sentence")).to_contain_text("a native backfill")


def test_days_and_hours_picked_in_the_calendar_are_kept_until_they_reach_the_form(rig, open_page):
    hourly = Definition("", Timetable("0 * * * *"), start_date=day(1), end_date=day(9)).to_json()
    dag = rig.deployment.dags.create(name="hourly", is_stale=False, stored_definition=hourly)
    with open_page() as page:

        def click(number, *hours):
            page.locator(f"#day-2025-01-0{number}").click()
            expect(page.locator("#hours legend")).to_contain_text(f"2025-01-0{number}")
            for hour in hours:
                page.locator("#hours").get_by_label(hour).click()

        page.goto(f"/dags/{dag.pk}/")
        click(2, "03:00")
        click(3)
        click(4, "05:00", "05:00")
        click(2, "07:00")
        page.get_by_role("link", name="Earlier").click()
        expect(page.get_by_text("Coverage, 2024")).to_be_visible()
        page.reload()
        expect(page.locator("#picked")).to_have_text("1 day and 2 times")
        page.get_by_role("button", name="Backfill the chosen days").click()

        chosen = "2025-01-02T03:00:00+00:00, 2025-01-02T07:00:00+00:00, 2025-01-03"
        expect(page.get_by_label("List of dates")).to_have_value(chosen)
