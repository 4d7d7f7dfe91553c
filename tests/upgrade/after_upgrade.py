"""The checks that test_stored_state.py runs in a process of their own. The first class must come first."""

import os
import re
from datetime import timedelta

import pytest
from django.test import Client

from tests.support.fake_airflow import day
from tests.upgrade import stored_state
from tests.upgrade.installation import upgraded

STATE = stored_state.read(os.environ["STORED_STATE"])
IDS, SECRETS, ANSWERS = STATE["ids"], STATE["secrets"], STATE["answers"]
# Migrating adds to these.
GROWING_TABLES = ("django_migrations", "django_content_type", "auth_permission")
# Sentences may be reworded, and the rest depend on the time of asking. Each must still be there.
MAY_DIFFER = {"airflow_disagrees", "write_refusal", "risk", "wait", "forecast", "is_stale"}


@pytest.fixture(scope="module")
def site():
    with upgraded(STATE) as installation:
        yield installation


def as_far_as(old, new):
    """`new` without the fields that were added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: old[key] if key in MAY_DIFFER else as_far_as(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_far_as, old, new))
    return new


def one_of_each(path, *fields):
    return {tuple(item[field] for field in fields): item["id"] for item in ANSWERS[path]["items"]}.values()


class TestEverythingIsFound:
    def test_no_row_is_lost_or_doubled(self, site):
        before = {table: count for table, count in STATE["row_counts"].items() if table not in GROWING_TABLES}
        before["backfills_action"] += 1  # The launch of the repair's plan, which the release did not record.
        assert {table: site.column(f"SELECT count(*) FROM {table}")[0] for table in before} == before

    def test_the_api_answers_as_the_release_did(self, site):
        for path, before in ANSWERS.items():
            now = site.get(path)
            if path == "/actions":
                now = {"items": now["items"][1:], "count": now["count"] - 1}
            assert as_far_as(before, now) == before, path

    def test_a_repair_is_not_made_a_second_time(self, site):
        launch = site.get("/actions")["items"][0]
        assert (launch["kind"], launch["state"]) == ("launch", "done")
        assert site.post(f"/plans/{launch['plan']}/launch").json()["id"] == launch["id"]

        (repair,) = (each for each in ANSWERS["/actions"]["items"] if each["kind"] == "repair")
        assert site.get(f"/findings/{repair['finding']}/repair", "ada")["refusal"] == "This finding has been repaired."

    def test_the_session_and_a_password_sign_in(self, site):
        assert b"ada@example.com" in site.browser.get("/account/").content

        browser = Client(headers={"Host": "localhost"})
        browser.post("/login/", {"username": "nora", "password": SECRETS["password"]})
        assert b"nora@example.com" in browser.get("/account/").content
        assert browser.get("/findings/").status_code == 403

    def test_tokens_keep_their_roles(self, site):
        roles = [site.get("/me", name)["role"] for name in ("ada", "otto", "vera")]
        assert roles == ["admin", "operator", "viewer"]
        site.get("/me", "revoked", expect=401)
        assert site.browser.get("/metrics", headers=site.bearer("vera")).status_code == 200

    def test_every_page_opens(self, site):
        paths = ["/", "/dags/", "/findings/?show=all", "/activity/", "/deployments/", "/alerts/", "/alerts/mail/"]
        paths += ["/backfills/new/", SECRETS["unsubscribe"]]
        for pk in one_of_each("/backfills", "status", "is_ordered"):
            paths += [f"/backfills/{pk}/?run=1", f"/backfills/{pk}/runs.csv"]
        paths += [f"/findings/{pk}/repair/" for pk in one_of_each("/findings?show=all", "kind", "deployment")]
        for prefix, table in (("plans", "plan"), ("activity", "action"), ("alerts/mail", "mail")):
            paths += [f"/{prefix}/{pk}/" for pk in site.column(f"SELECT id FROM backfills_{table}")]
        paths += [f"/deployments/{pk}/" for pk in site.column("SELECT id FROM backfills_deployment")]
        paths += [f"/dags/{pk}/" for pk in site.column("SELECT max(id) FROM backfills_dag GROUP BY deployment_id")]

        browser = site.browser
        assert browser.get("/account/").status_code == 200  # Or each would lead to the sign-in page, which opens.
        assert {path: browser.get(path, follow=True).status_code for path in paths} == dict.fromkeys(paths, 200)

    def test_every_list_of_the_admin_opens(self, site):
        browser = site.browser
        lists = set(re.findall(r'href="(/admin/\w+/\w+/)"', browser.get("/admin/").content.decode()))
        assert "/admin/backfills/webhook/" in lists
        assert {path: browser.get(path).status_code for path in lists} == dict.fromkeys(lists, 200)


@pytest.fixture(scope="class")
def finished(site):
    """Runs the loops, and does what people would, until the work is done."""

    def is_at_rest():
        if site.get("/actions?state=working")["items"]:
            return False
        listed = (each for name in site.airflows for each in site.get(f"/backfills?deployment={name}")["items"])
        return not any(each["is_active"] for each in listed)

    write_on_both_sides_of_the_cursors(site)
    site.failing["ordered"] = [day(3)]
    site.post(f"/actions/{IDS['asking_action']}/answer", {"go_on": True})
    site.post(f"/plans/{IDS['ready_plan']}/launch")
    site.until(lambda: site.get(f"/backfills/{IDS['one_at_a_time']}")["halt_reason"])
    site.started_by_the_stop = days_started(site, "ordered")

    site.post(f"/backfills/{IDS['one_at_a_time']}/skip")
    site.until(lambda: all(backfill.completed_at for backfill in site.airflows["production"].backfills))
    # Its dates are in another zone than the DAG's, of which the release did not warn.
    refused = site.post(f"/plans/{IDS['date_list_plan']}/launch").json()["id"]
    site.until(lambda: site.get(f"/actions/{refused}")["replacement_plan"])
    site.post(f"/plans/{site.get(f'/actions/{refused}')['replacement_plan']}/launch")
    site.until(is_at_rest)
    site.turn(timedelta(minutes=1))  # What waits out a grace time is now told.
    return site


def write_on_both_sides_of_the_cursors(site):
    """Only a mirror that started afresh would meet the log rows that lie behind its cursor."""
    database, hosted = site.databases["history"], site.airflows["hosted"]
    database.update("log", {"id": database.rows("log", event="success")[0].id}, event="patch_dag", owner="behind")
    database.log("patch_dag", dag_id="orders_export", owner="ahead")
    run = hosted.run_on(day(5))
    hosted.record("patch_dag", run, run_id=None, owner="behind", when=STATE["stopped_at"] - timedelta(minutes=1))
    hosted.record("patch_dag", run, run_id=None, owner="ahead")


def days_started(site, deployment):
    """Before the upgrade too."""
    return [date.day for date in site.airflows[deployment].started]


def outcomes(site, backfill):
    return [run["outcome"] for run in site.get(f"/backfills/{IDS[backfill]}/runs")["items"]]


def state_of(site, action):
    found = site.get(f"/actions/{IDS[action]}")
    return found["state"] if found["state"] == "done" else found


class TestTheWorkIsFinished:
    def test_the_sealed_credentials_open(self, finished):
        assert finished.passwords == {name: data["password"] for name, data in STATE["airflows"].items()}
        assert {each["error"] for each in finished.get("/deployments")["items"]} == {""}

    def test_a_native_backfill_that_was_launched_here_names_its_person(self, finished):
        launches = [each for each in ANSWERS["/actions"]["items"] if each["kind"] == "launch" and each["backfill"]]
        creators = [finished.get(f"/backfills/{each['backfill']}")["created_by"] for each in launches]
        assert len(creators) > 1 and creators == [each["created_by"] for each in launches]

    def test_both_mirrors_go_on_from_their_cursors(self, finished):
        planted = finished.column(
            "SELECT name || ' ' || event.user FROM backfills_logevent event "
            "JOIN backfills_deployment deployment ON deployment.id = deployment_id "
            "WHERE event.user IN ('behind', 'ahead')"
        )
        assert sorted(planted) == ["history ahead", "hosted ahead"]

    def test_what_waited_in_the_outbox_is_sent_once(self, finished):
        received = [message["Message-ID"] for message in finished.mail_server.received]
        assert sorted(each for each in received if each in IDS["waiting_mails"]) == sorted(IDS["waiting_mails"])
        assert sum("shipments_daily" in post["text"] for post in finished.posts) == len(IDS["waiting_posts"])

    def test_subscribers_hear_the_news_and_nothing_old_again(self, finished):
        received = finished.mail_server.received
        news = [message for message in received if message["Message-ID"] not in IDS["waiting_mails"]]
        assert {message["To"] for message in news} - {"vera@example.com"} == {"otto@example.com", "team@example.com"}
        # That Airflow's scheduler has been silent since it was captured, which is news.
        of_history = [message["Subject"] for message in news if "[history]" in message["Subject"]]
        assert [subject for subject in of_history if "No scheduler has sent a heartbeat" not in subject] == []

    def test_the_findings_stay_as_they_were(self, finished):
        def standing(answer):
            fields = ("kind", "opened_at", "acknowledged_by", "resolved_at")
            return {each["id"]: [each[field] for field in fields] for each in answer["items"]}

        before, now = standing(ANSWERS["/findings?show=all"]), standing(finished.get("/findings?show=all"))
        assert {pk: now.get(pk) for pk in before} == before

    def test_the_question_is_answered_and_the_launch_ends(self, finished):
        assert state_of(finished, "asking_action") == "done"
        assert days_started(finished, "asking") == [1, 2]

    def test_its_idempotency_key_still_names_that_launch(self, finished):
        request = {"deployment": "asking", "dag_id": "orders", "from_date": "2025-01-01", "to_date": "2025-01-02"}
        again = finished.post("/plans", request).json()["id"]
        launch = finished.post(f"/plans/{again}/launch", **{"Idempotency-Key": "nightly"}).json()
        assert launch.get("id") == IDS["asking_action"], launch

    def test_consent_that_was_given_is_not_asked_for_again(self, finished):
        assert state_of(finished, "consented_action") == "done"
        assert days_started(finished, "consented") == [1, 2, 2]

    def test_the_retry_does_its_second_half(self, finished):
        assert state_of(finished, "half_done_action") == "done"
        assert days_started(finished, "retrying") == [1, 2, 4, 5]

    def test_a_cap_of_one_still_stops_at_a_failure(self, finished):
        assert finished.started_by_the_stop == [1, 2, 3]

    def test_the_ordered_backfills_run_each_date_once(self, finished):
        assert days_started(finished, "ordered") == [1, 2, 3, 4, 5]
        assert outcomes(finished, "one_at_a_time") == ["success", "success", "failed", "success", "success"]
        assert days_started(finished, "hosted") == [5, 4, 3, 2, 1]
        assert outcomes(finished, "three_at_a_time") == ["success"] * 5

    def test_the_ready_plans_launch_on_the_dates_that_they_showed(self, finished):
        assert days_started(finished, "production")[10:] == [10, 11, 12, 21, 23]

    def test_the_blocked_plan_stays_blocked(self, finished):
        assert finished.post(f"/plans/{IDS['blocked_plan']}/launch").status_code == 409
