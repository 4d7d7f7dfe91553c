import re
from datetime import timedelta

import pytest
from django.contrib.staticfiles import finders
from django.test import Client

from backfills.models import Action, Backfill, Deployment, Plan
from scheduler.loops import plan as plan_loop
from tests.support.fake_airflow import day
from tests.support.pages import page
from tests.support.people import ApiClient, make_user
from tests.support.rig import outcomes

pytestmark = pytest.mark.both_databases

REQUEST = {"deployment": "production", "dag_id": "orders", "from_date": "2025-01-01", "to_date": "2025-01-05"}


def planned(api, **changes):
    plan = api.post("/plans", REQUEST | changes)
    assert plan["state"] == "building"
    plan_loop.step(plan["id"])
    return api.get(f"/plans/{plan['id']}")


def finished(api, fake, action):
    fake.finish(Action.objects.get(pk=action["id"]))
    action = api.get(f"/actions/{action['id']}")
    assert action["state"] == "done", action["message"]
    return action


class TestReading:
    def test_a_deployment_comes_without_its_secrets(self, api, fake):
        (listed,) = api.get("/deployments")["items"]
        assert listed == api.get("/deployments/production") and listed["is_stale"] is False
        assert not re.search("password|sealed|sqlite|postgres", repr(listed))

    def test_backfills_have_their_true_status(self, api, restore):
        restore("af332_2_open")
        stranded = api.get("/backfills", status="stranded")
        assert stranded["count"] == 2 and {each["airflow_disagrees"] for each in stranded["items"]} == {"completed"}
        first = stranded["items"][0]
        assert api.get("/backfills", airflow_id=first["airflow_id"], dag_id=first["dag_id"])["items"] == [first]
        assert api.get("/backfills", deployment="other") == {"items": [], "count": 0}

    def test_a_backfill_says_why_it_waits_and_when_it_ends(self, api, restore):
        watched = restore("af332_2_open")
        assert "paused" in api.get(f"/backfills/{watched.backfill('pause_bf').pk}")["wait"]["sentence"]
        times = [f"2030-01-0{number}T00:00:00Z" for number in (1, 2, 3)]
        Backfill.objects.update(stored_wait=None, stored_forecast=[6.0, *times, False])
        assert api.get("/backfills", status="running")["items"][0]["forecast"]["likely"] == times[1]

    def test_runs_are_paged_by_ordinal(self, api, restore):
        url = f"/backfills/{restore('af321_7_natural_large').backfill(1).pk}/runs"
        pages = [api.get(url, limit=1000, offset=offset) for offset in (0, 1000)]
        assert [run["ordinal"] for each in pages for run in each["items"]] == list(range(1, 1097))
        assert api.get(url, outcome="failed")["count"] == 0

    def test_lists_cost_the_same_however_long(self, api, restore, django_assert_max_num_queries):
        backfill = restore("af332_2_open").backfill("serial")
        api.get("/me")
        for url in ("/backfills", "/findings", f"/backfills/{backfill.pk}/runs"):
            with django_assert_max_num_queries(5):
                assert api.get(url)["count"] > 3

    def test_an_acknowledged_finding_leaves_the_list(self, api, restore):
        backfill = restore("af332_2_open").backfill("race_done")
        (finding,) = api.get("/findings", backfill=backfill.pk, kind="out_of_order")["items"]
        assert finding["facts"]["ordinals"] == [3]

        assert api.post(f"/findings/{finding['id']}/acknowledge", expect=200)["acknowledged_by"] == "operator"

        assert api.get("/findings", show="needs_attention")["count"] == 13


class TestActing:
    def test_from_a_plan_to_a_controlled_backfill(self, api, fake, monkeypatch):
        monkeypatch.setattr("scheduler.loops.act.controls.QUIET_AFTER_CREATION", timedelta(seconds=-1))
        fake.failing = None
        plan = planned(api, max_active_runs=2, direction="reverse", conf={"a": "é"})
        assert (plan["state"], plan["counts"]["create"], plan["blockers"]) == ("ready", 5, [])
        assert api.get(f"/plans/{plan['id']}/runs", limit=1)["items"][0]["logical_date"].startswith("2025-01-05")

        launch = finished(api, fake, api.post(f"/plans/{plan['id']}/launch"))
        url = f"/backfills/{launch['backfill']}"

        assert (api.get(url)["max_active_runs"], api.get(url)["total"]) == (2, 5)
        for control, status in (("pause", "paused"), ("resume", "queued"), ("cancel", "cancelled")):
            assert finished(api, fake, api.post(f"{url}/{control}"))["created_by"] == "operator"
            fake.run_to(Backfill.objects.get(), status)
        assert "closed" in api.post(f"{url}/pause", expect=409)["message"]
        assert [each["kind"] for each in api.get("/actions")["items"]] == ["cancel", "resume", "pause", "launch"]

    def test_an_ordered_backfill_is_retried_skipped_and_capped(self, api, fake):
        fake.failing = [day(2)]
        backfill = fake.run_to(fake.launch(mode="ordered", max_active_runs="1"), "stopped")
        url = f"/backfills/{backfill.pk}"
        assert "Only failed" in api.post(f"{url}/retry", {"ordinals": [1]}, expect=409)["message"]
        assert api.post(f"{url}/retry", {"ordinal": [2]}, expect=422)["details"][0]["field"] == "ordinal"

        assert finished(api, fake, api.post(f"{url}/retry", {"ordinals": [2, 2]}))["arguments"] == {"ordinals": [2]}
        fake.run_to(backfill, "stopped")
        finished(api, fake, api.post(f"{url}/skip"))
        finished(api, fake, api.post(f"{url}/set_cap", {"max_active_runs": 3}))

        assert outcomes(fake.run_to(backfill, "failed")) == ["success", "failed", "success", "success", "success"]
        assert backfill.max_active_runs == 3

    def test_a_repair_makes_the_calls_of_its_preview_once(self, api, fake):
        fake.failing = None
        fake.launch()
        fake.airflow.control(1, "cancel")
        fake.airflow.clear(fake.airflow.run_on(day(2)))
        fake.failing, fake.airflow.writes = (), []
        fake.sync()
        url = f"/findings/{api.get('/findings')['items'][0]['id']}/repair"
        calls = api.get(url)["calls"]

        action = api.post(url)

        assert api.post(url)["id"] == action["id"]
        finished(api, fake, action)
        assert fake.airflow.writes == [call.partition(" {")[0] for call in calls] != []
        fake.until("the cure", lambda: api.get(url)["refusal"])
        assert api.post(url, expect=409)["message"] == api.get(url)["refusal"]

    def test_an_action_that_asks_is_answered(self, api, fake):
        url = f"/actions/{fake.request_launch().pk}/answer"
        api.post(url, {"go_on": True}, expect=409)
        Action.objects.update(state="asking")
        assert api.post(url, {"go_on": False}, expect=200)["state"] == "failed"

    def test_a_blocked_plan_says_why_and_cannot_be_launched(self, api, fake):
        plan = planned(api, dag_id="nonesuch")
        assert (plan["state"], plan["blockers"][0]["field"]) == ("blocked", "dag_id")
        api.post(f"/plans/{plan['id']}/launch", expect=409)

    def test_a_risk_must_be_accepted(self, api, fake):
        url = f"/plans/{planned(api)['id']}/launch"
        Plan.objects.update(warnings=[{"code": "early_closing_risk", "field": "", "text": "It may close early."}])
        assert "It may close early." in api.post(url, expect=409)["message"]
        api.post(url, {"accepts_risk": True})

    def test_a_watch_only_deployment_takes_nothing(self, api, fake):
        backfill = fake.launch()
        Deployment.objects.update(is_watch_only=True)
        assert "watch-only" in api.post("/plans", REQUEST, expect=422)["message"]
        assert "watch-only" in api.post(f"/backfills/{backfill.pk}/pause", expect=409)["message"]


class TestIdempotency:
    def launch(self, api, plan, key="nightly", expect=202):
        return api.post(f"/plans/{plan['id']}/launch", expect=expect, **{"Idempotency-Key": key})

    def test_a_script_that_plans_again_gets_its_first_launch(self, api, fake):
        first, second = planned(api), planned(api)
        assert len({self.launch(api, plan)["id"] for plan in (first, first, second)}) == 1
        assert Action.objects.get().plan_id == first["id"]

    def test_a_key_is_bound_to_its_request_and_its_user(self, api, fake):
        first, other = planned(api), planned(api, to_date="2025-01-06")
        self.launch(api, first)
        assert "another request" in self.launch(api, other, expect=409)["message"]
        assert "under way" in self.launch(ApiClient(make_user("admin")), other, expect=409)["message"]

    def test_a_refused_launch_leaves_its_key_unused(self, api, fake):
        self.launch(api, planned(api, dag_id="nonesuch"), expect=409)
        self.launch(api, planned(api))


class TestErrors:
    @pytest.mark.parametrize(
        ("changes", "field"),
        [
            ({"from_date": "2025-02-01"}, "from_date"),
            ({"deployment": "other"}, "deployment"),
            ({"dag_id": ""}, "dag_id"),
            ({"dag_id": "a\0b"}, "dag_id"),
            ({"note": "\ud800"}, "note"),
            ({"conf": {"a": "\0"}}, "conf"),
            ({"conf": {"a": float("nan")}}, "conf"),
            ({"max_active_runs": 0}, "max_active_runs"),
            ({"dates": [7]}, "dates.0"),
        ],
    )
    def test_a_bad_request_names_its_field_and_stores_nothing(self, api, fake, changes, field):
        assert [each["field"] for each in api.post("/plans", REQUEST | changes, expect=422)["details"]] == [field]
        assert not Plan.objects.exists()

    def test_every_error_has_one_shape(self, api, monkeypatch):
        monkeypatch.setattr("dashboard.api.v1.rights_of", None)
        api.client.raise_request_exception = False
        errors = [
            api.post("/plans", "{", expect=400),
            api.get("/backfills", expect=400, dag_id="\0"),
            ApiClient(make_user("none")).get("/me", expect=403),
            api.get("/nowhere", expect=404),
            api.get(f"/backfills/{10**30}", expect=404),
            api.post("/backfills", expect=405),
            api.get("/backfills", expect=422, offset=10**30),
            api.get("/me", expect=500),
            Client().get("/api/v1/me").json()["error"],
        ]
        assert all(set(error) == {"code", "message", "details"} and error["message"] for error in errors)
        assert [error["code"] for error in errors[-4:]] == [
            *("method_not_allowed", "invalid", "server_error", "unauthorized")
        ]


def test_the_docs_load_only_our_own_files(client):
    files = re.findall(r'(?:src|href)="([^"]+)"', page(client, "/api/v1/docs"))
    assert files and all(finders.find(file.removeprefix("/static/")) for file in files)
