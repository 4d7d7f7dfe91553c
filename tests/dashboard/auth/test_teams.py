"""A member of one team neither sees, touches nor hears of another team's DAGs."""

import csv
import re
from datetime import timedelta
from importlib import import_module

import pytest
from django.apps import apps
from django.urls import reverse
from django.utils import timezone

from backfills import actions, never_rerun
from backfills.models import Action, Backfill, Dag, Finding, Link, Mail, NeverRerun, Plan, Silence, Subscription, Team
from dashboard.auth import access
from tests.support.alerting import find, subscribe
from tests.support.fake_airflow import DAY, day
from tests.support.pages import page, words
from tests.support.people import ApiClient, browser_of, make_member, make_user
from tests.support.smtp import body

SECRET = "zz_"
TYPED = {"deployment": "production", "from_date": "2025-01-02", "to_date": "2025-01-02", "reprocess": "completed"}


def three_teams(airflow):
    """Only mart is ours."""
    airflow.add("zz_up", until=4)
    mart = airflow.add("mart", until=4, reads={"zz_up": [0 * DAY]})
    mart.dag |= {"tags": [{"name": "finance"}, {"name": "a.b"}], "owners": ["ada", "bo"]}
    airflow.add("zz_down", until=4, reads={"mart": [0 * DAY]})


@pytest.fixture
def rig(pipeline):
    return pipeline(three_teams)


def dag(name):
    return Dag.objects.get(name=name)


class World:
    """One row of every kind that is another team's, and a chain that has a DAG of ours."""

    def __init__(self, rig, post):
        subscribe("boss@example.com", user=make_user("admin"), least_severity="info")
        self.chain = rig.run_to(rig.chain(dag="zz_up", to_date="2025-01-02"), "success")
        self.theirs, self.ours = self.chain.root, self.chain.backfills.get(dag__name="mart")
        rig.rerun("zz_up", day(3))
        self.finding = find(self.theirs, "zz_up is stuck")
        self.action = self.theirs.actions.get()
        self.plan = rig.plan(dag="zz_up")
        self.mark = never_rerun.mark(dag("zz_up"), "tidy", "It mails", user="admin")[0]
        later = timezone.now() + timedelta(days=1)
        post.run(minutes=10)
        self.silence = Silence.objects.create(dag_pattern="zz_up", reason="Known", expires_at=later)
        Backfill.objects.filter(pk=self.theirs.pk).update(status="failed", counts={"failed": 2})

    def calls(self):
        """By route, the arguments of its address and what is sent there. Those with an id name another team's row."""
        pair = {"deployment": "production", "upstream_dag_id": "zz_up", "downstream_dag_id": "zz_down"}
        form, finding = TYPED | {"dag": "zz_up"}, self.finding
        span = {"since": "2020-01-01T00:00:00Z", "until": "2999-01-01T00:00:00Z", "kind": finding.kind, "newest": 10**9}
        by_id = [
            (
                self.theirs.pk,
                """backfill report api:backfill api:runs api:tasks api:report api:progress
                api:report_text api:pause api:resume api:cancel api:retry api:skip api:set_cap api:set_stop_rule
                api:continue api:set_pace""",
            ),
            (
                self.chain.pk,
                """chain chain_report api:chain api:chain_report api:chain_progress api:pause_chain
                api:chain_report_text api:resume_chain api:cancel_chain api:skip_chain api:retry_chain
                api:continue_chain api:pace_chain""",
            ),
            (
                finding.pk,
                """acknowledge unacknowledge repair rebuild api:finding api:acknowledge api:unacknowledge api:repair
                api:plan_rebuild""",
            ),
            (self.plan.pk, "plan launch api:plan api:plan_runs api:plan_preview api:launch"),
            (self.action.pk, "action answer api:action api:answer"),
            (self.theirs.dag_id, "dag never_rerun allow_rerun link"),
            (self.mark.pk, "api:mark"),
            (self.silence.pk, "end_silence api:silence"),
            (Mail.objects.first().pk, "mail"),
            (Subscription.objects.first().pk, "remove_subscription api:subscription"),
        ]
        plain = """overview findings dags deployments activity alerts mails test_mail metrics new_token api:me
            api:deployments api:backfills api:findings api:actions api:marks api:chains api:links api:subscriptions
            api:silences unacknowledge_storm"""
        return {
            **{route: ([pk], {}) for pk, routes in by_id for route in routes.split()},
            **dict.fromkeys(plain.split(), ([], {})),
            **dict.fromkeys(["new_backfill", "dag_details", "answers"], ([], form)),
            **dict.fromkeys(["dismiss", "undismiss"], ([], {"backfills": self.theirs.pk})),
            **dict.fromkeys(["api:switch_off_link", "api:reset_link"], ([], pair)),
            "control": ([self.theirs.pk, "retry"], {}),
            "chain_control": ([self.chain.pk, "retry"], {}),
            "report_file": ([self.theirs.pk, "md"], {}),
            "chain_report_file": ([self.chain.pk, "json"], {}),
            "export": ([self.theirs.pk, "json"], {}),
            "activity_file": (["csv"], {}),
            "acknowledge_storm": ([], span),
            "dag_names": ([], {"deployment": "production"}),
            "new_silence": ([], {"dag_pattern": "zz_up", "reason": "Mine", "hours": 4}),
            "api:deployment": (["production"], {}),
            "api:plans": ([], TYPED | {"dag_id": "zz_up"}),
            "api:typed_plan": ([], {"deployment": "production", "typed": {"dag": "zz_up", "dates": "2025-01-02"}}),
            "api:mark_task": ([], {"deployment": "production", "dag_id": "zz_up", "task": "build", "reason": "Mine"}),
            "api:declare_link": ([], pair | {"offsets": ["1d"]}),
            "api:add_silence": ([], {"dag_pattern": "zz_up", "reason": "Mine", "hours": 4}),
            "api:subscribe": ([], {"address": "not an address"}),
        }


def stored():
    models = (Action, Plan, NeverRerun, Link, Silence, Subscription, Finding)
    return [list(model.objects.order_by("pk").values()) for model in models], [
        list(Backfill.objects.order_by("pk").values_list("dismissed_at"))
    ]


def names_in(response):
    """The name of a sensor is that of a task of ours, whatever it is called after."""
    return re.findall(rf"(?<!wait_){SECRET}\w+", response.content.decode())


def test_every_route_as_a_member_of_another_team(rig, post):
    world, ada = World(rig, post), make_member("ada", dag_patterns=["mart"])
    calls, before, admin = world.calls(), stored(), make_user("admin")
    clients = {user: (browser_of(user), ApiClient(user).client) for user in (ada, admin)}
    assert set(calls) == {route for route, rule in access.RULES.items() if rule.role.label in ("viewer", "operator")}

    leaks, seen_by_admin = [], set()
    for route, (arguments, data) in calls.items():
        url, is_api = reverse(route, args=arguments), access.RULES[route].by_token
        client, typed = clients[ada][is_api], set(re.findall(rf"{SECRET}\w+", str(data)))
        answers = [client.get(url, data), client.get(url, data, headers={"HX-Request": "true", "X-Revision": "old"})]
        answers += (
            [client.post(url, data, "application/json"), client.delete(url)] if is_api else [client.post(url, data)]
        )
        leaks += [(route, each.status_code) for each in answers if set(names_in(each)) - typed]
        is_theirs = arguments and isinstance(arguments[0], int) and "chain" not in route
        leaks += [(route, each.status_code) for each in answers if is_theirs and each.status_code not in (404, 405)]
        if not data and names_in(clients[admin][is_api].get(url)):
            seen_by_admin.add(route)

    assert leaks == [] and stored() == before
    assert seen_by_admin >= {"overview", "findings", "activity_file", "chain", "mail", "api:links", "api:silences"}


def test_pages_of_our_own_count_other_dags_and_do_not_name_them(rig, post):
    world, ada = World(rig, post), make_member("ada", dag_patterns=["mart"])
    browser, api = browser_of(ada), ApiClient(ada)
    stale = Finding.objects.get(kind="stale_downstream", dag__name="mart")
    plan = rig.plan(dag="mart", with_downstream="yes", with_missing_upstream="yes")
    ours = f"/backfills/{world.ours.pk}"
    urls = [f"{ours}/", f"{ours}/?run=1", f"{ours}/report/", f"/dags/{world.ours.dag_id}/", f"/plans/{plan.pk}/"]
    urls += [
        f"/backfills/new/?plan={plan.pk}",
        f"/backfills/new/?again={world.ours.pk}",
        f"/findings/{stale.pk}/repair/",
    ]
    urls += [f"/chains/{world.chain.pk}/?date={world.ours.runs.first().pk}"]
    paths = [ours, f"{ours}/report", f"{ours}/progress", f"/findings/{stale.pk}"]
    paths += [f"/plans/{plan.pk}{part}" for part in ("", "/preview", "/runs")]

    assert [url for url in urls if names_in(browser.get(url, follow=True))] == []
    assert [path for path in paths if names_in(api.client.get(f"/api/v1{path}"))] == []
    chain = api.get(f"/chains/{world.chain.pk}")
    assert ([each["dag_id"] for each in chain["backfills"]], chain["hidden_dags"]) == (["mart"], 2)
    assert "3 with 2 that you may not see" in words(page(browser, f"/chains/{world.chain.pk}/"))
    assert api.get("/chains", dag_id="zz_up")["items"] == []
    counted = re.findall(r"^backfillwatch_backfills{.* ([1-9].*)$", page(api.client, "/metrics"), re.MULTILINE)
    assert counted == ["1.0"]

    subscribe("boss@example.com", user=ada)
    mail = Mail.objects.get(subject__contains="Chain", recipient="boss@example.com")
    assert browser.get(f"/alerts/mail/{mail.pk}/").status_code == 404


@pytest.mark.both_databases
def test_a_chain_needs_the_right_to_operate_every_dag(rig):
    ada = make_member("ada", dag_patterns=["mart"])
    Team.objects.create(name="readers", role="viewer").members.add(ada)
    api, plan = ApiClient(ada), rig.plan(dag="mart", with_downstream="yes")

    assert "every DAG that this plan concerns" in api.post(f"/plans/{plan.pk}/launch", expect=403)["message"]
    assert "1 DAG that you may not operate" in api.get(f"/plans/{plan.pk}/preview")["refusal"]
    assert "/launch/" not in page(browser_of(ada), f"/plans/{plan.pk}/")

    chain = rig.finish(actions.launch(plan, user="admin")).backfill.chain
    api.post(f"/chains/{chain.pk}/cancel", expect=403)
    api.post(f"/backfills/{chain.root_id}/pause", expect=403)
    Team.objects.filter(name="ada's").update(dag_patterns=["mart", "zz_d*"])
    api.post(f"/chains/{chain.pk}/cancel")


@pytest.mark.parametrize("by_api", [False, True])
@pytest.mark.both_databases
def test_a_scope_goes_by_deployment_pattern_tag_or_owner(pipeline, by_api):
    pipeline(three_teams, by_api=by_api)
    scopes = [
        ({"dag_tags": ["finance"]}, ["mart"]),
        ({"dag_owners": ["bo"]}, ["mart"]),
        ({"dag_tags": ["Finance", "fin", "a_b"], "dag_owners": ["b"], "dag_patterns": ["MART", "mar", "zz.up"]}, []),
        ({"dag_patterns": ["zz_?p"], "dag_owners": ["ada"]}, ["mart", "zz_up"]),
        ({"deployments": ["production"]}, ["mart", "zz_down", "zz_up"]),
        ({"deployments": ["staging"], "dag_patterns": ["*"]}, []),
    ]
    for number, (scope, expected) in enumerate(scopes):
        visible = Dag.objects.visible_to(make_member(f"user{number}", **scope))
        assert sorted(visible.values_list("name", flat=True)) == expected, scope


def test_mail_goes_only_to_those_who_may_see_the_dag(rig, post):
    for name, scope in (("ada", {"dag_tags": ["finance"]}), ("cy", {"dag_patterns": ["other"]})):
        subscribe("", user=make_member(name, **scope), least_severity="info")
    subscribe("by-tag@example.com", dag_tag="finance")
    subscribe("by-owner@example.com", dag_owner="nobody")

    rig.rerun("zz_up", day(3))
    mails = {each["To"]: body(each) + body(each, "html") + each["Subject"] for each in post.run(minutes=30)}

    assert set(mails) == {"ada@example.com", "by-tag@example.com"}
    assert "[hidden DAG]" in mails["ada@example.com"] and SECRET not in mails["ada@example.com"]
    assert "zz_up" in mails["by-tag@example.com"]


def test_mail_that_waits_is_withheld_once_the_right_is_gone(rig, post):
    subscribe("", user=make_member("ada", dag_patterns=["mart"]))
    find(rig.launch(dag="mart", mode="ordered"))
    post.server.refusals = {"ada@example.com": "451 Later"}
    post.run(minutes=5)
    post.server.refusals = {}
    assert Mail.objects.pending().count() == 1

    Team.objects.update(dag_patterns=["other"])

    assert post.run(minutes=10) == []


def test_a_members_silence_holds_only_their_dags(rig):
    api = ApiClient(make_member("ada", dag_patterns=["mart"]))
    made = api.post("/silences/add", {"reason": "Upgrade", "hours": 2}, expect=200)

    assert [each.name for each in Dag.objects.all() if Silence.objects.get().covers_dag(each)] == ["mart"]
    api.delete(f"/silences/{made['id']}")
    assert api.get("/silences")["items"] == []


def test_overview_starts_with_my_teams(rig):
    ada = make_member("ada", dag_patterns=["mart"])
    ada.groups.set(make_user("viewer").groups.all())
    made = [rig.launch(dag=name, mode="ordered") for name in ("mart", "zz_down")]

    def listed(**query):
        return [f'"backfill-{each.pk}"' in page(browser_of(ada), "/", **query) for each in made]

    assert (listed(), listed(team="all")) == ([True, False], [True, True])
    assert "/pause/" not in page(browser_of(ada), f"/backfills/{made[1].pk}/")


class TestTokens:
    def test_one_that_has_expired_says_so(self, db):
        api = ApiClient(make_user("admin"), expires_at=timezone.now())
        assert "This token expired at" in api.get("/me", expect=401)["message"]

    def test_one_is_narrower_than_its_user_and_never_wider(self, rig):
        def plans(api, name, expect):
            return api.post("/plans", TYPED | {"dag_id": name}, expect=expect)

        assert "held to less" in plans(ApiClient(make_user("admin"), role="viewer"), "mart", 403)["message"]
        narrow = ApiClient(make_user("admin"), dag_pattern="mart")
        plans(narrow, "mart", 202)
        plans(narrow, "zz_up", 422)
        narrow.get("/teams", expect=403)
        narrow.get("/subscriptions", expect=403)
        plans(ApiClient(make_user("admin"), deployment="staging"), "mart", 422)
        plans(ApiClient(make_member("ada", dag_patterns=["mart"]), dag_pattern="*"), "zz_up", 422)
        plans(ApiClient(make_user("viewer"), role="operator"), "mart", 403)

    def test_the_form_sets_its_limits(self, rig, client_as):
        typed = {"name": "CI", "days": 30, "role": "viewer", "deployment": "production", "dag_pattern": "ma*"}
        assert "viewer · ma* · production" in client_as("operator").post(reverse("new_token"), typed).text
        assert (make_user("operator").api_tokens.get().expires_at - timezone.now()).days == 29


def test_the_person_is_named_in_airflow_and_in_activity(rig, client_as):
    plan = rig.plan(dag="zz_up", mode="ordered", from_date="2025-01-04", to_date="2025-01-05")
    rig.run_to(rig.finish(actions.launch(plan, user="=ada")).backfill, "success")
    rig.launch(dag="mart", mode="ordered")

    notes = [rig.airflow.dags["zz_up"].run_on(day(number)).note for number in (4, 5)]
    assert notes == [f"{what} by =ada through backfillwatch." for what in ("Cleared", "Triggered")]
    (row,) = csv.DictReader(page(client_as("viewer"), "/activity.csv", person="ADA").splitlines())
    assert (row["created_by"], row["dag_id"], row["kind"]) == ("'=ada", "zz_up", "launch")


def test_an_upgrade_keeps_the_mail_of_a_user_without_a_role(post):
    subscribe("", user=make_user("none"))
    subscribe("", user=make_user("viewer"))
    import_module("backfills.migrations.0016_teams").keep_mail_of_users_without_a_role(apps, None)

    assert set(Subscription.objects.values_list("address", "user__username")) == {
        ("none@example.com", None),
        ("", "viewer"),
    }


def test_a_member_whose_team_has_no_dag_is_told_so(fake):
    browser = browser_of(make_member("ada", dag_tags=["sale"]))
    assert "None of your teams has a DAG." in browser.get("/dags/").content.decode()
