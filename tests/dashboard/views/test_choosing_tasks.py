"""Task selections, marks and the options of a retry, through the pages, the API and the commands."""

import json
import re

import pytest

from backfills.models import Action, NeverRerun, Plan
from dashboard.cli import main
from scheduler.loops import plan as plan_loop
from tests.support.fake_airflow import day

DATES = {"from_date": "2025-01-01", "to_date": "2025-01-03"}
FORM = {"deployment": "production", "dag": "orders", "mode": "auto", **DATES}
GROUPED = {"extract": ["eu.load"], "eu.load": ["<b>notify"], "<b>notify": []}


@pytest.fixture
def rig(with_tasks):
    return with_tasks()


def boxes(page, name):
    return re.findall(rf'name="{name}" value="([^"]+)"[^>]*?( checked)?>', page)


def mark(client, rig, task="notify", reason="It mails <customers>"):
    path = f"/dags/{rig.deployment.dags.get().pk}/never-rerun/"
    return client.post(path, {"task": task, "reason": reason}, follow=True).text


class TestTheForm:
    def test_it_lists_the_tasks_in_order_and_ticks_those_that_were_named(self, with_tasks, admin_client):
        with_tasks(GROUPED, by_api=True).deployment.dags.update(
            stored_definition={
                "tasks": [{"task_id": n, "downstream": GROUPED[n], "groups": n.split(".")[:-1]} for n in GROUPED]
            }
        )
        page = admin_client.get("/backfills/new/", {"dag": "orders", "tasks": "eu ex*"}).text

        assert boxes(page, "tasks")[:4] == [
            ("extract", ""),
            ("eu", " checked"),
            ("eu.load", ""),
            ("&lt;b&gt;notify", ""),
        ]
        assert 'name="tasks" value="ex*"' in page and "2 of 3 tasks will run: extract, eu.load." in page

    def test_by_the_api_alone_it_has_the_tasks_read(self, with_tasks, admin_client):
        rig = with_tasks(by_api=True)
        rig.deployment.dags.update(stored_definition={}, defined_at=None)
        assert "reading its tasks" in admin_client.get("/backfills/new/dag/", FORM).text

        rig.sync()

        page = admin_client.get("/backfills/new/dag/", FORM | {"tasks": "load"}).text
        assert ("load", " checked") in boxes(page, "tasks") and "reading its tasks" not in page
        assert not rig.deployment.dags.get().wants_definition

    def test_the_answers_are_summed_up_at_once(self, rig, admin_client):
        def said(**fields):
            return admin_client.post("/backfills/new/answers/", FORM | fields).text

        chosen = said(tasks=["transform", ""], downstream_tasks="on", except_tasks=["notify"])
        assert "2 of 4 tasks will run: transform, load." in chosen and "ordered backfill, because Airflow" in chosen
        assert "Did you mean load?" in said(tasks="lod")
        assert "a native backfill, as you chose. The automatic choice is ordered" in said(
            mode="native", max_active_runs=1
        )
        assert not Plan.objects.exists()

    def test_boxes_and_patterns_make_one_selection(self, rig, admin_client):
        admin_client.post("/backfills/new/", FORM | {"tasks": ["extract", "l*"], "run_on_latest": "yes"})
        plan_loop.step((made := Plan.objects.get()).pk)

        page = admin_client.get(f"/plans/{made.pk}/").text
        assert (
            "<dt>Tasks to run</dt><dd><b>extract</b>, <b>load</b>" in page
            and "<dd>transform, notify<p><b>What follows" in page
        )

    def test_params_are_fields(self, rig, admin_client):
        limit = {"default": 10, "schema": {"type": "integer"}, "description": "Rows <at most>."}
        rig.airflow.serialized["params"] = [
            ["limit", limit],
            ["region", {"default": "eu", "schema": {"enum": ["eu", "us"]}}],
        ]
        rig.deployment.dags.update(defined_at=None)
        rig.sync()

        page = admin_client.get("/backfills/new/dag/", FORM).text
        assert "Rows &lt;at most&gt;. Integer; default: 10." in page and page.index("param.limit") < page.index(">us<")
        refused = admin_client.post("/backfills/new/", FORM | {"param.limit": "ten", "param.region": '"us"'}).text
        assert "must be a number" in refused and 'value="ten"' in refused and '&quot;us&quot;" selected' in refused
        admin_client.post("/backfills/new/", FORM | {"param.limit": "10", "param.region": '"us"', "conf": '{"x": 1}'})
        assert Plan.objects.get().request.conf == {"x": 1, "region": "us"}

    def test_run_again_fills_it_in_but_overrules_nothing(self, rig, admin_client):
        mark(admin_client, rig)
        typed = {"tasks": "notify", "overrule_never_rerun": "notify", "note": "INC-7", "max_active_runs": "2"}
        backfill = rig.run_to(rig.launch(**DATES, **typed), "success")
        assert f"?again={backfill.pk}" in admin_client.get(f"/backfills/{backfill.pk}/").text

        page = admin_client.get("/backfills/new/", {"again": backfill.pk})
        assert page.context["form"].initial.items() >= {**DATES, "note": "INC-7", "max_active_runs": "2"}.items()
        assert ("notify", " checked") in boxes(page.text, "tasks")
        assert boxes(page.text, "overrule_never_rerun") == [("notify", "")]

    def test_and_so_it_does_for_one_made_in_airflow(self, rig, admin_client):
        order = {"from_date": day(4).isoformat(), "to_date": day(5).isoformat(), "reprocess_behavior": "none"}
        rig.airflow.create_backfill(order | {"max_active_runs": 3, "run_backwards": True, "dag_run_conf": {"a": 1}})
        rig.sync()
        rig.turn()

        filled = (
            admin_client.get("/backfills/new/", {"again": rig.deployment.backfills.get().pk}).context["form"].initial
        )
        admin_client.post("/backfills/new/", filled)
        again = Plan.objects.get().request
        assert (again.first, again.last, again.cap, again.is_reversed, again.conf) == (
            day(4),
            day(5),
            3,
            True,
            {"a": 1},
        )


class TestMarks:
    def test_they_are_set_and_taken_away_on_the_dags_page_and_both_are_logged(self, rig, admin_client):
        assert "<b>notify</b>: It mails &lt;customers&gt;" in mark(admin_client, rig)
        assert "Did you mean notify?" in mark(admin_client, rig, "notfy")
        assert "Give a reason" in mark(admin_client, rig, "load", " ")

        admin_client.post(f"/dags/{rig.deployment.dags.get().pk}/allow-rerun/", {"task": "notify"})

        assert not NeverRerun.objects.exists()
        assert [each.kind for each in Action.objects.order_by("pk")] == ["never_rerun", "allow_rerun"]
        assert "may be re-run again" in admin_client.get("/activity/").text

    def test_through_the_api(self, rig, api):
        body = {"deployment": "production", "dag_id": "orders", "task": "n*", "reason": "mail"}
        (made,) = api.post("/marks/add", body, 200)

        assert [each["task_id"] for each in api.get("/marks", dag_id="orders")["items"]] == ["notify"]
        assert "no task or group" in api.post("/marks/add", body | {"task": "nothing"}, 409)["message"]
        assert api.client.delete(f"/api/v1/marks/{made['id']}").status_code == 204 and not NeverRerun.objects.exists()

    def test_on_the_command_line(self, rig, capsys):
        command = ["never-rerun", "production", "orders", "notify"]
        assert main(command) == 2 and main([*command, "--reason", "it mails"]) == 0
        assert "notify: it mails" in capsys.readouterr().out
        assert [main([*command[:3], "n*", "--remove"]) for _ in range(2)] == [0, 2]


def test_the_command_line_chooses_tasks(rig, capsys):
    command = ["create", "production", "orders", "--from", "2025-01-01", "--to", "2025-01-03", "--dry-run"]
    chosen = ["--task", "transform", "--downstream-tasks", "--except-task", "notify"]

    assert main([*command, *chosen]) == 0
    assert "Runs: transform, load\nKeeps: extract, notify\n" in capsys.readouterr().out
    main([*command, *chosen, "--format", "json"])
    assert json.loads(capsys.readouterr().out)["mode"] == "ordered"
    assert main([*command, "--task", ""]) == 2 and "is empty" in capsys.readouterr().err


def test_the_api_chooses_tasks_and_offers_lists(rig, api):
    def asked(expect=202, **fields):
        return api.post("/plans", {"deployment": "production", "dag_id": "orders", **DATES, **fields}, expect)

    def planned(**fields):
        plan_loop.step(number := asked(**fields)["id"])
        return api.get(f"/plans/{number}")

    made = planned(tasks=["load"], downstream_tasks=True)
    assert (made["mode"], made["tasks"], made["kept_tasks"]) == (
        "ordered",
        ["load", "notify"],
        ["extract", "transform"],
    )
    assert planned(tasks=["lod"])["blockers"][0]["offer"] == {"tasks": ["load"]}
    assert "is empty" in asked(422, tasks=[" "])["message"]
    assert "Only an ordered" in asked(422, tasks=["load"], mode="native")["message"]
    assert planned(reprocess="completed").items() >= {"mode": "native", "tasks": None}.items()


class TestRetry:
    @pytest.fixture
    def failed(self, with_tasks):
        rig = with_tasks(days=0, dag={"bundle_version": "a" * 40})
        rig.airflow.breaking = {"load@1"}
        return rig, rig.run_to(rig.launch(to_date="2025-01-01"), "failed")

    def test_its_page_defaults_to_the_failed_tasks_and_the_latest_code(self, failed, admin_client):
        rig, backfill = failed
        path = f"/backfills/{backfill.pk}/retry/"
        assert "has not changed since the failure" in admin_client.get(path).text
        rig.airflow.dag["bundle_version"] = "b" * 40
        rig.sync()

        page = admin_client.get(path).text

        assert "has not changed" not in page and "version aaaaaaaa" in page and "version bbbbbbbb" in page
        chosen = {name: next(v for v, is_on in boxes(page, name) if is_on) for name in ("start_from", "run_on_latest")}
        admin_client.post(path, chosen)
        assert backfill.actions.get(kind="retry").arguments == {"start_from": "failed_tasks", "run_on_latest": True}

    @pytest.mark.parametrize(
        ("body", "stored"),
        [
            ({}, {}),
            (
                {"start_from": "failed_tasks", "run_on_latest_version": False},
                {"start_from": "failed_tasks", "run_on_latest": False},
            ),
        ],
    )
    def test_the_api_keeps_its_defaults(self, failed, api, body, stored):
        api.post(f"/backfills/{failed[1].pk}/retry", body)
        assert failed[1].actions.get(kind="retry").arguments == stored
