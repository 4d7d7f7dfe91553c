"""FAB's real permissions and its limit on logins, and Airflow's own heartbeat threshold."""

from contextlib import suppress
from datetime import timedelta

import pytest

from backfills.errors import PlainError
from backfills.progress import waiting
from scheduler.airflow.api.client import CreateBackfill
from scheduler.airflow.api.rest import Api, ApiError
from scheduler.connecting import BadConnection, connect
from tests.support.fake_airflow import day
from tests.support.grants import documented_permissions
from tests.support.rig import Loops
from tests.support.waiting import wait_for

pytestmark = pytest.mark.production
# Only a real pause or cancel needs it, so the first of those names it.
NOT_TRIED_ON_3_0 = {"can edit on Backfills"}


def told_to(airflow, user):
    try:
        return " ".join(connect(airflow.connection(user, by_api=True, user=user)).missing_rights.values())
    except BadConnection as error:
        return str(error)


def test_the_manuals_permissions_are_enough_and_each_is_named_when_it_alone_is_missing(airflow):
    assert told_to(airflow, "backfillwatch") == ""

    permissions, unnamed = documented_permissions(airflow.release), set()
    for number, missing in enumerate(sorted(permissions)):
        airflow.add_account(f"without_{number}", permissions - {missing})
        if f"“{missing}”" not in told_to(airflow, f"without_{number}"):
            unnamed.add(missing)
    assert unnamed == (NOT_TRIED_ON_3_0 if airflow.release == (3, 0) else set())


@pytest.mark.parametrize("role", ["Viewer", "User", "Op"])
def test_what_each_of_airflows_own_roles_lacks(airflow, role):
    airflow.add_user(role, role)
    lacking = {"event_log"} | ({"clear_runs", "clear_tasks"} if role == "Viewer" else set())
    if role == "Viewer" or (role, airflow.release) == ("User", (3, 0)):
        lacking.add("create_backfills")
    assert set(connect(airflow.connection(role, by_api=True, user=role)).missing_rights) == lacking


def test_a_backfill_whose_dag_may_no_longer_be_read_is_not_gone(airflow):
    permissions = documented_permissions(airflow.release)
    airflow.add_account("narrowed", permissions)
    airflow.client.set_dag_paused("hidden", True)
    made = airflow.client.create_backfill(CreateBackfill("hidden", day(1), day(2), "none"))
    loops = Loops(connect(airflow.connection("narrowed", by_api=True, user="narrowed")))
    loops.sync()
    backfill = loops.deployment.backfills.get(airflow_id=made.airflow_id)

    airflow.grant("narrowed", permissions - {"can read on DAGs", "can edit on DAGs"} | {"can read on DAG:jumped"})

    def says_why():
        loops.deployment.backfills.filter(pk=backfill.pk).ask_for_read()
        with suppress(PlainError):  # Airflow 3.0 then refuses the list of all runs too.
            loops.sync()
        backfill.refresh_from_db()
        assert backfill.removed_at is None
        return "forbids" in backfill.read_error + loops.deployment.error

    wait_for("the refusal", says_why)


def test_a_silent_scheduler_is_healthy_until_airflows_own_threshold(airflow, watchers, monkeypatch):
    """Ours is made shorter than any heartbeat, as it is for an Airflow whose threshold has been raised."""
    monkeypatch.setattr(waiting, "HEARTBEAT_ALLOWANCE", timedelta())
    made = airflow.client.create_backfill(CreateBackfill("unserved", day(1), day(1), "none"))
    for loops in watchers:
        causes = []

        def finds_the_true_cause(loops=loops, causes=causes):
            backfill = loops.deployment.backfills.filter(airflow_id=made.airflow_id).first()
            causes += [backfill.wait.cause] if backfill and backfill.wait else []
            return "no_worker" in causes

        loops.until("the cause", finds_the_true_cause)
        assert "no_scheduler" not in causes
    airflow.client.mark("unserved", airflow.client.runs("unserved")[0].run_id, "failed")


def test_a_wrong_password_tried_again_and_again_locks_nobody_out(airflow):
    with Api(airflow.url, username="backfillwatch", password="an old one") as api:
        for _ in range(10):
            with pytest.raises(ApiError, match="Wrong user name or password"):
                api.call("GET", "/dags")
    with airflow.api() as api:
        assert api.verify()
