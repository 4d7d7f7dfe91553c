"""What the API account may do is tried on connecting, and what it lacks is named."""

import pytest
from django.utils import timezone

from backfills.models import Deployment
from scheduler.airflow.api import permissions
from scheduler.connecting import Connection, connect
from scheduler.loops import api_check, mirror
from tests.support.fake_airflow import URL, FakeAirflow
from tests.support.grants import documented_permissions
from tests.support.pages import page, words
from tests.support.people import browser_of, make_member

NO_LOG = "The API account may not read the event log. It needs “can read on Audit Logs”, as role Admin has."


@pytest.fixture
def viewer(db, monkeypatch):
    airflow = FakeAirflow().install(monkeypatch)
    airflow.refused = {"eventLogs": 403, "POST /(backfills|dags/orders)": 403}
    return airflow


def connected(**options):
    return connect(Connection("production", None, URL, "admin", "password", **options))


def checked_again():
    Deployment.objects.update(api_check_due_at=timezone.now())
    api_check.step(*api_check.due_ids())
    return Deployment.objects.get().missing_rights


def test_it_connects_and_says_what_to_grant_until_that_is_done(viewer, admin_client, api):
    deployment = connected()

    assert set(deployment.missing_rights) == {"event_log", "create_backfills", "clear_runs", "clear_tasks"}
    text = words(page(admin_client, "/deployments/"))
    assert NO_LOG in text and "may not clear or mark runs of orders." in text
    assert NO_LOG in api.get("/deployments/production")["missing_rights"]
    assert viewer.writes == []

    for left, expected in (({"eventLogs": 403}, {"event_log": NO_LOG}), ({}, {})):
        viewer.refused = left
        assert checked_again() == expected
    Deployment.objects.update(api_check_due_at=timezone.now())
    assert api_check.due_ids() == []


def test_a_watch_only_deployment_needs_no_right_to_write(viewer):
    assert connected(is_watch_only=True).missing_rights == {"event_log": NO_LOG}


def test_nor_does_one_that_becomes_watch_only(viewer):
    connected()
    connect(Connection("production", is_watch_only=True))
    assert checked_again() == {"event_log": NO_LOG}


@pytest.mark.parametrize("status", [429, 503])
def test_a_passing_failure_grants_nothing(viewer, status):
    viewer.refused = {"eventLogs": status}
    assert "not yet known" in connected().missing_rights["event_log"]
    assert list(checked_again()) == ["event_log"]
    viewer.refused = {"eventLogs": 403}
    assert checked_again() == {"event_log": NO_LOG}


def test_airflow_3_0_logs_dry_runs_of_clears_so_they_are_not_repeated(viewer):
    viewer.version = "3.0.6"
    before = connected().missing_rights
    viewer.requests.clear()
    assert checked_again() == before and not [url for url in viewer.requests if "/clear" in url]


def test_a_member_of_another_team_is_not_told_which_dag_was_tried(viewer):
    mirror.sync(connected())
    text = page(browser_of(make_member("ada", "viewer", dag_patterns=["mart"])), "/deployments/")
    assert "may not clear" in text and "orders" not in text


def test_beside_a_database_it_needs_no_right_to_the_log(fake):
    fake.airflow.refused = {"eventLogs": 403}
    assert connect(Connection("production")).missing_rights == {}


@pytest.mark.parametrize(
    ("request_line", "right"),
    [
        ("GET /dags/a/details", "dags"),
        ("GET /dags/~/dagRuns", "runs"),
        ("GET /dags/a/tasks", "tasks"),
        ("GET /dags/a/dagRuns/b/taskInstances/c/tries", "tasks"),
        ("POST /dags/~/dagRuns/~/taskInstances/list", "tasks"),
        ("GET /dags/a/dagRuns/b/taskInstances/c/logs/2", "task_logs"),
        ("POST /dags/a/dagRuns", "create_runs"),
        ("PATCH /dags/a/dagRuns/b", "clear_runs"),
        ("PATCH /dags/a/dagRuns/b/taskInstances/c", "clear_tasks"),
        ("PATCH /dags/a", "pause_dags"),
        ("PUT /backfills/1/cancel", "control_backfills"),
    ],
)
def test_a_forbidden_request_names_its_own_right(request_line, right):
    method, path = request_line.split()
    assert permissions.advice_for(method, f"/team/api/v2{path}") == permissions.RIGHTS[right].advice


def test_the_manual_gives_just_the_permissions_that_are_asked_for():
    text = " ".join(right.permissions for right in permissions.RIGHTS.values())
    named = {part.partition("”")[0] for part in text.split("“")[1:]}
    assert named == documented_permissions((3, 0)) | documented_permissions((3, 4))
