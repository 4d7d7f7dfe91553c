"""Links and chains as people and programs meet them: pages, commands, the API and the mail."""

import json
import re
from datetime import timedelta

import pytest
from django.utils import timezone

from backfills.models import Backfill, Chain, Finding, Link, Need, Plan
from dashboard.cli.entry import main
from scheduler.loops import plan as plan_loop
from scheduler.loops import prune
from tests.support.alerting import subscribe
from tests.support.fake_airflow import day
from tests.support.fake_pipeline import HOUR
from tests.support.pages import words


@pytest.fixture
def rig(pipeline):
    return pipeline()


def dag_url(rig, name):
    return f"/dags/{rig.deployment.dags.get(name=name).pk}/"


def built(response):
    plan_loop.step(Plan.objects.latest("pk").pk)
    return response["Location"]


class TestPages:
    def test_a_dags_page_shows_its_links_and_only_an_operator_may_change_them(self, rig, client_as):
        shown = words(client_as("viewer").get(dag_url(rig, "mart")).text)

        assert re.search("It reads .*staging wait_staging reads publish: 1 day earlier. Learned from", shown)
        assert re.search("It is read by .*report", shown) and "Switch off" not in shown

    def test_a_wrong_declaration_keeps_what_was_typed(self, rig, client_as):
        browser, typed = client_as("operator"), {"side": "read_by", "other": "report", "offsets": "<b>1"}
        refused = browser.post(f"{dag_url(rig, 'staging')}link/", typed, follow=True).text
        assert "is not an offset" in refused and 'value="&lt;b&gt;1"' in refused

        shown = browser.post(f"{dag_url(rig, 'staging')}link/", typed | {"offsets": "2 days"}, follow=True).text
        assert "2 days earlier. Declared by operator." in words(shown)
        browser.post(f"{dag_url(rig, 'staging')}link/", typed | {"change": "reset"})
        assert Link.objects.count() == 2

    def test_a_plans_offer_fills_the_form_whose_plan_is_launched_as_a_chain(self, rig, client_as):
        browser = client_as("operator")
        offer = re.search(r'href="([^"]+)">Include report', browser.get(f"/plans/{rig.plan().pk}/").text)[1]
        assert re.search(r'name="with_dags" value="report"', browser.get(offer.replace("&amp;", "&")).text)

        typed = {"dag": "staging", "from_date": "2025-01-01", "to_date": "2025-01-02", "reprocess": "completed"}
        address = built(browser.post("/backfills/new/", typed | {"mode": "auto", "with_dags": "report"}))
        shown = words(browser.get(address).text)
        assert "Chain from staging" in shown and "Launch 6 runs" in shown
        assert "mart on 2 dates: 2-3 January 2025. It runs wait_staging, build, publish, tidy." in shown
        launching = browser.post(f"{address}launch/")["Location"]
        rig.turn()
        assert browser.get(launching)["Location"] == f"/chains/{Chain.objects.get().pk}/"

    def test_the_strips_share_an_axis_and_a_date_shows_what_it_waits_for(self, pipeline, client_as):
        def build(airflow):
            airflow.add("staging", HOUR, until=2)
            airflow.add("mart", until=2, reads={"staging": [-number * HOUR for number in range(24)]})

        rig = pipeline(build)
        chain = rig.chain(from_date="2025-01-02 05:00", to_date="2025-01-02 07:00", max_active_runs="1")
        date = chain.members[1].runs.get()
        shown = client_as("viewer").get(f"/chains/{chain.pk}/?date={date.pk}").text

        strips = re.findall(r'<tr class="strip">(.*?)</tr>', shown)
        assert [re.findall(r'colspan="(\d+)"', each) for each in strips] == [["1", "1", "1"], ["3"]]
        assert "It waits for 3 of its 3 inputs." in shown and shown.count("is-input") == 3
        assert "staging, 2 January 2025 06:00 to 07:00 (UTC): waiting" in words(shown)

    def test_a_held_chain_is_retried_from_its_page_and_reported_as_one(self, rig, client_as):
        browser, rig.airflow.breaking = client_as("operator"), {("staging", day(1), "build")}
        address = f"/chains/{rig.run_to(rig.chain(to_date='2025-01-02'), 'stopped').pk}/"
        assert "mart is held on 2 January 2025, because staging on 1 January 2025" in words(browser.get(address).text)
        assert "<dt>staging</dt><dd>1 January 2025</dd>" in browser.get(f"{address}retry/").text

        rig.airflow.breaking = set()
        browser.post(f"{address}retry/", {"start_from": "failed_tasks"})
        rig.run_to(Chain.objects.get(), "success")
        assert "This chain is closed" in browser.post(f"{address}pause/", follow=True).text
        assert "report: Succeeded (2 succeeded)." in words(browser.get(f"{address}report/").text)
        assert browser.get(f"{address}report.md").text.startswith(
            f"# Chain {Chain.objects.get().pk} from staging: Succeeded"
        )

    def test_a_stale_findings_button_leads_to_the_plan_of_its_rebuild(self, rig, client_as):
        rig.rerun("staging", day(2))
        browser, finding = client_as("operator"), Finding.objects.get(dag__name="mart")
        assert "Plan the rebuild" in browser.get(dag_url(rig, "mart")).text

        assert "Launch 2 runs" in browser.get(built(browser.post(f"/findings/{finding.pk}/rebuild/"))).text


class TestApi:
    def test_a_chain_is_planned_launched_steered_and_reported(self, rig, api):
        asked = {"deployment": "production", "dag_id": "staging", "dates": ["2025-01-02"], "mode": "ordered"}
        asked |= {"reprocess": "completed"}

        def planned(**more):
            plan_loop.step(pk := api.post("/plans", asked | more)["id"])
            return api.get(f"/plans/{pk}")

        stale = planned()["makes_stale"]
        assert [(each["dag_id"], each["dates"]) for each in stale] == [("mart", 1), ("report", 1)]
        plan = planned(**stale[1]["offer"])
        assert [each["dag_id"] for each in plan["chain"]] == ["mart", "report"]
        assert api.get(f"/plans/{plan['id']}/runs", dag_id="mart")["items"][0]["ds"] == "2025-01-03"
        api.post(f"/plans/{plan['id']}/launch")
        rig.turn()
        (chain,) = api.get("/chains", dag_id="report")["items"]
        assert {each["chain"] for each in chain["backfills"]} == {chain["id"]}
        assert len(api.post(f"/chains/{chain['id']}/pause")) == 3
        assert "No date of this chain has failed" in api.post(f"/chains/{chain['id']}/retry", expect=409)["message"]
        rig.turn()
        api.post(f"/chains/{chain['id']}/resume")
        rig.run_to(Chain.objects.get(), "success")
        assert api.get(f"/chains/{chain['id']}/report")["counts"] == {"success": 3}
        of_one = api.get(f"/backfills/{chain['backfills'][0]['id']}/report/text")["markdown"]
        assert f"one DAG of chain {chain['id']}" in of_one
        assert "one DAG of" not in api.get(f"/chains/{chain['id']}/report/text")["markdown"]

    def test_links_are_listed_declared_switched_off_and_reset(self, rig, api):
        pair = {"deployment": "production", "upstream_dag_id": "staging", "downstream_dag_id": "mart"}
        (found,) = api.get("/links", dag_id="staging")["items"]
        assert found["strands"][0]["offsets"] == ["1d"]

        assert (
            api.post("/links/declare", pair | {"offsets": ["-6d"]}, expect=200)["strands"][0]["rule"] == "6 days later"
        )
        assert "Say which dates" in api.post("/links/declare", pair | {"offsets": []}, expect=409)["message"]
        assert api.post("/links/switch_off", pair, expect=200)["is_off"]
        assert api.client.post("/api/v1/links/reset", pair, "application/json").status_code == 204
        assert api.get("/links", dag_id="staging")["items"] == [found]

    def test_a_stale_finding_has_its_facts_and_its_repair_is_a_plan(self, rig, api):
        rig.rerun("staging", day(2))
        (finding,) = api.get("/findings", kind="stale_downstream", dag_id="mart")["items"]

        assert finding["facts"] == {"upstream_dag_id": "staging", "stale_dates": ["2025-01-03T00:00:00+00:00"]}
        assert "begins with a plan" in api.post(f"/findings/{finding['id']}/repair", expect=409)["message"]
        assert api.post(f"/findings/{finding['id']}/plan")["dag_id"] == "mart"


class TestCommands:
    @pytest.fixture
    def run(self, rig, capsys, monkeypatch):
        monkeypatch.setattr("dashboard.cli.startup.start_django", lambda: None)

        def command(line, status=0):
            assert main(line.split()) == status
            return "".join(capsys.readouterr())

        return command

    def test_link(self, run):
        assert "mart → report\n  wait_mart reads publish: the same date." in run("link production")
        assert "6 days later, the same date. Declared by" in run("link production staging report --offset -6d 0")
        assert "staging → mart (switched off)" in run("link production staging mart --off")
        assert "name the upstream DAG first" in run("link production mart staging --off", status=2)
        assert "give --offset" in run("link production report staging", status=2)

    def test_create_repair_and_report(self, rig, run):
        create = "create production staging --from 2025-01-02 --to 2025-01-02 --reprocess completed"
        assert "Makes stale: mart on 1 date: 3 January 2025. To include that, use --with-dag mart" in run(
            f"{create} --dry-run"
        )
        plan = json.loads(run(f"{create} --with-dag mart --with-missing-upstream --dry-run --format json"))
        assert (plan["mode"], [each["dag_id"] for each in plan["chain"]]) == ("ordered", ["mart"])

        rig.rerun("staging", day(2))
        assert "With report: 1 date" in run(f"repair {Finding.objects.get(dag__name='mart').pk} --yes")
        rig.until("the chain", lambda: Chain.objects.filter(status="success").exists())
        assert "## report: what ran" in run(f"report --chain {Chain.objects.get().pk}")


def test_a_chain_has_one_ending_mail(rig, post):
    subscribe(least_severity="info")
    post.run(minutes=5)
    chain = rig.run_to(rig.chain(to_date="2025-01-02"), "success")
    rig.turn()

    (mail,) = post.run(minutes=10)
    assert mail["Subject"] == f"[production] Chain {chain.pk} from staging ended: Succeeded (6 runs of 3 DAGs)"
    assert f"/chains/{chain.pk}/" in mail.get_body(["plain"]).get_content()


def test_an_old_chain_is_pruned_whole_and_a_removed_deployment_takes_its_links_along(rig):
    rig.run_to(rig.chain(to_date="2025-01-01"), "success")
    rig.deployment.alerts.update(closed_at=timezone.now())
    for _ in range(2):
        prune.prune_now(timezone.now() + timedelta(days=4000))
    assert not (Backfill.objects.exists() or Chain.objects.exists() or Need.objects.exists())

    rig.chain(to_date="2025-01-01")
    assert prune.remove(rig.deployment) and not (Link.objects.exists() or Chain.objects.exists())
