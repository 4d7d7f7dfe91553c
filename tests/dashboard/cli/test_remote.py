"""The commands against a server. Its loops take a turn whenever a command rests."""

import json
import subprocess
import sys
from datetime import timedelta
from types import SimpleNamespace

import httpx
import pytest
from django.test import Client
from django.utils import timezone

from backfills.models import Action, Backfill, Plan
from dashboard.cli import create, main, waiting
from dashboard.demo.local_airflow import free_port
from dashboard.models import ApiToken
from scheduler.loops import plan as plan_loop
from tests.support.fake_airflow import day
from tests.support.people import ApiClient, make_member, make_user
from tests.support.product import Product
from tests.support.smtp import WebServer

CREATE = "create production orders --from 2025-01-01 --to 2025-01-03 --yes"


class Remote:
    def __init__(self, rig, monkeypatch, capsys):
        self.rig, self.monkeypatch, self.capsys = rig, monkeypatch, capsys
        self.now, self.down_for, self.on_rest, self.answers = 0.0, 0, lambda: None, {}
        make_client = httpx.Client

        def client(**options):
            if str(options.get("base_url")).startswith("http://testserver"):
                options["transport"] = httpx.MockTransport(self._answer)
            elif str(options.get("base_url")).endswith("/api/v1"):  # Or the stand-in for Airflow would answer.
                options.setdefault("transport", httpx.HTTPTransport())
            return make_client(**options)

        monkeypatch.setattr(httpx, "Client", client)
        monkeypatch.setattr(waiting, "time", SimpleNamespace(monotonic=lambda: self.now, sleep=self._rest))
        monkeypatch.setenv("BACKFILLWATCH_SERVER", "http://testserver/")
        for name in create.CI_RUN_IDS:
            monkeypatch.delenv(name, raising=False)
        self.use(make_user("operator"))

    def use(self, user, **limits):
        self.monkeypatch.setenv("BACKFILLWATCH_TOKEN", ApiClient(user, **limits).secret + "\n")

    def _answer(self, request):
        if self.down_for:
            self.down_for -= 1
            if self.down_for % 2:
                return httpx.Response(502)
            raise httpx.ConnectError("Connection refused")
        if request.url.path in self.answers:
            return self.answers[request.url.path]
        headers = {
            name: request.headers[name] for name in ("Authorization", "Idempotency-Key") if name in request.headers
        }
        path = request.url.raw_path.decode()
        answer = Client().generic(request.method, path, request.content, "application/json", headers=headers)
        return httpx.Response(answer.status_code, content=answer.content)

    def _rest(self, seconds):
        self.now += seconds
        assert self.now < 3600
        for pk in Plan.objects.filter(state="building").values_list("pk", flat=True):
            plan_loop.step(pk)
        self.on_rest()
        if self.down_for < 10:
            self.rig.turn()

    def __call__(self, line, status=0):
        code, said = main(line.split()), self.capsys.readouterr()
        assert code == status, said
        self.out, self.err = said
        return self.out + self.err

    def json(self, line, status=0):
        self(f"{line} --format json", status)
        return json.loads(self.out)


@pytest.fixture
def run(with_tasks, monkeypatch, capsys):
    return Remote(with_tasks({"load": ["tidy"], "tidy": []}, days=0), monkeypatch, capsys)


def pk():
    return Backfill.objects.get().pk


class TestWaiting:
    @pytest.mark.parametrize("mode", ["", "--ordered"])
    def test_all_is_right(self, run, mode):
        run(f"{CREATE} {mode} --wait")

        assert f"orders #{pk()}: Succeeded (3 succeeded).\n" in run.out
        assert run.out.endswith(f"http://testserver/backfills/{pk()}/\n") and "\r" not in run.err
        assert Action.objects.get().created_by == "operator"

    def test_a_failure_and_its_retry(self, run):
        run.rig.failing = [day(2)]
        assert "Had failures (1 failed, 2 succeeded)" in run(f"{CREATE} --wait", 1) and "2 January 2025" in run.out
        assert run.json(f"status {pk()}")["verdict"] == "check"

        run.rig.failing = ()
        done = run.json(f"retry {pk()} --start-from failed-tasks --wait")

        assert (done["result"]["counts"], done["actions"][0]["kind"]) == ({"success": 3}, "retry")

    def test_green_runs_that_left_work_undone_are_not_right(self, run):
        run.rig.airflow.define({"load": ["tidy"], "tidy": []}, tidy={"trigger_rule": "all_done"})
        run.rig.airflow.breaking = {"load@2"}
        assert "2 January 2025 ended green, but failed in task load" in run(f"{CREATE} --wait", 1)

    def test_a_trial_a_stop_and_a_pause_need_a_person(self, run):
        assert "1 of 1 date succeeded" in run(f"{CREATE} --try-first 1 --max-active-runs 1 --wait", 3)
        run.rig.failing = [day(2)]
        assert "Stopped" in run(f"continue {pk()} --wait", 3)

        run.rig.failing = ()
        run(f"pause {pk()}")
        run.rig.turn()
        assert "Paused" in run(f"retry {pk()} --wait", 3)
        run(f"resume {pk()} --wait")

    def test_the_time_runs_out(self, run):
        run.rig.failing = None
        result = run.json(f"{CREATE} --wait --timeout 1m", 3)["result"]

        assert f"backfillwatch status {pk()} --wait" in run.err and result["verdict"] == "timed_out"
        assert run.now == 60 and len(run.err.splitlines()) < 6

    def test_ctrl_c_leaves_it_running(self, run):
        def interrupt():
            if Backfill.objects.exists():
                raise KeyboardInterrupt

        run.on_rest = interrupt
        run(f"{CREATE} --ordered --wait", 130)
        assert f"It goes on. To follow it, run: backfillwatch status {pk()} --wait" in run.err
        run.on_rest = lambda: None
        run(f"status #{pk()} --wait")

    @pytest.mark.parametrize(("calls", "status"), [(6, 0), (10_000, 3)])
    def test_it_rides_out_a_restart_but_not_for_ever(self, run, calls, status):
        run(CREATE)
        run.rig.until("the launch", Backfill.objects.exists)

        def go_down():
            run.down_for, run.on_rest = calls, lambda: None

        run.on_rest = go_down
        assert run(f"status {pk()} --wait", status).count("Still trying") == 1

    def test_a_token_that_expires_meanwhile_is_no_refusal(self, run):
        run.on_rest = lambda: Backfill.objects.exists() and ApiToken.objects.update(expires_at=timezone.now())
        assert run.json(f"{CREATE} --wait", 3)["action_id"] and "It goes on" in run.err

    def test_a_launch_whose_answer_never_comes_is_no_refusal(self, run):
        run.on_rest = lambda: run.answers.update({f"/api/v1/plans/{Plan.objects.get().pk}/launch": httpx.Response(504)})
        assert "It may have been launched" in run(f"{CREATE} --wait --timeout 10s", 3)

    @pytest.mark.parametrize("answer", [403, 502])
    def test_a_failure_just_after_the_launch_is_no_refusal(self, run, answer):
        refusal = httpx.Response(answer, json={"error": {"message": "No.", "details": []}})
        run.on_rest = lambda: run.answers.update({"/api/v1/deployments": refusal})
        assert "Succeeded" in run(f"{CREATE} --wait")

    def test_another_teams_dag_may_be_named_like_a_verdict(self, run):
        for name in ("running", "right"):
            run.rig.deployment.dags.create(name=name, is_stale=True)
        run.use(make_member("ada", dag_patterns=["orders"]))
        assert run.json(f"{CREATE} --wait")["result"]["verdict"] == "right"

    def test_a_launch_that_was_replaced_is_followed_to_the_end_of_its_replacement(self, run):
        run.rig.failing = [day(2)]
        first = Action.objects.get(pk=run.json(f"{CREATE} --idempotency-key k")["action_id"])
        Action.objects.update(state="done", finished_at=timezone.now(), due_at=None)
        run.rig.launch()
        Plan.objects.exclude(pk=first.plan_id).update(replaces=first.plan)

        assert "Had failures" in run(f"{CREATE} --idempotency-key k --wait", 1)

    def test_a_terminal_gets_a_bar(self, run, monkeypatch):
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
        run(f"{CREATE} --max-active-runs 1 --wait")
        assert "\r1/3 |" in run.err

    def test_a_chain_is_followed_whole(self, pipeline, monkeypatch, capsys):
        run = Remote(pipeline(), monkeypatch, capsys)
        run(f"{CREATE.replace('orders', 'staging')} --from 2025-01-03 --reprocess completed --with-downstream --wait")
        assert "from staging: Succeeded (3 succeeded)" in run.out and "\nreport #" in run.out

    @pytest.mark.parametrize(
        "flags", ["--timeout 5m", "--wait --timeout 90", "--wait --timeout 0s", "--wait --dry-run"]
    )
    def test_wrong_flags_launch_nothing(self, run, flags):
        run(f"{CREATE} {flags}", 2)
        assert not Plan.objects.exists()


class TestRepeating:
    def test_a_request_that_is_under_way_is_joined(self, run):
        first = run.json(CREATE)["action_id"]
        assert f"launched already, as action {first}" in run(f"{CREATE} --wait") and Action.objects.count() == 1

    def test_a_job_that_has_joined_a_launch_keeps_to_it(self, run):
        for flags in ("a", "b --wait", "b --wait"):
            run(f"{CREATE} --reprocess completed --idempotency-key {flags}")
        assert Action.objects.count() == 1

    def test_nothing_to_run_may_be_a_success(self, run):
        run(f"{CREATE} --wait")
        assert "Nothing is left to run" in run(f"{CREATE} --wait", 2)
        assert "Nothing is left to run" in run(f"{CREATE} --wait --allow-empty")
        run("create production nothing --from 2025-01-01 --to 2025-01-03 --yes --allow-empty", 2)

    def test_a_job_that_is_run_again_launches_once_even_after_the_end(self, run, monkeypatch):
        for job, backfills in (("7", 1), ("7", 1), ("8", 2)):
            monkeypatch.setenv("GITHUB_RUN_ID", job)
            run(f"{CREATE} --ordered --reprocess completed --wait")
            assert Backfill.objects.count() == backfills

    def test_a_key_is_of_one_request_and_a_failed_launch_frees_it(self, run):
        run.rig.airflow.refused = {"POST /backfills$": 403}
        run(f"{CREATE} --idempotency-key k --wait", 2)
        run.rig.airflow.refused = {}
        run(f"{CREATE} --idempotency-key k --wait")
        assert "another request" in run(f"{CREATE} --idempotency-key k --reverse", 2)


def test_local_and_remote_print_the_same(run, monkeypatch):
    run(f"{CREATE} --wait")
    lines = ["list", "list production --status failed", f"report {pk()}", f"report {pk()} --format json"]
    lines += [f"pace {pk()}", "link production", f"status {pk()} --format json"]
    remote = [run(line) for line in lines]
    assert remote[0].splitlines()[1].split() == [
        *(str(pk()), "production", "orders", "native", "success", "3/3", "2025-01-01", "2025-01-03", "operator")
    ]

    monkeypatch.delenv("BACKFILLWATCH_SERVER")
    monkeypatch.setattr("dashboard.cli.startup.start_django", lambda: None)

    assert [run(line) for line in lines] == remote


class TestCauses:
    def one_line(self, run, line="list"):
        (said,) = run(line, 2).splitlines()
        return said

    def test_of_a_token(self, run, monkeypatch):
        run.use(make_user("operator"), expires_at=timezone.now() - timedelta(days=1))
        assert "This token expired" in self.one_line(run)
        for token, said in (
            ("bfw_wrong", "does not know the token"),
            ("", "is not set"),
            ("“a”", "other than a token"),
        ):
            monkeypatch.setenv("BACKFILLWATCH_TOKEN", token)
            assert said in self.one_line(run)

    def test_of_rights(self, run):
        run.use(make_user("viewer"))
        assert "needs the operator role, and yours is viewer" in self.one_line(run, CREATE)
        run.use(make_member("ada", dag_patterns=["other"]))
        assert "no DAG of that name that you may operate" in self.one_line(run, CREATE)

    @pytest.mark.parametrize(
        ("answer", "said"),
        [
            (httpx.Response(200, json={"username": "ada"}), "runs backfillwatch 0.1.0, and this command is"),
            (httpx.Response(200, json={"username": "ada", "version": "9.0"}), "runs backfillwatch 9.0"),
            (httpx.Response(200, json=[]), "foreign answer"),
            (httpx.Response(404, json={"detail": "Not Found"}), "not as backfillwatch does"),
            (httpx.Response(302, headers={"Location": "/login?code=1"}), "redirects to http://testserver/login."),
        ],
    )
    def test_of_a_server(self, run, answer, said):
        run.answers["/api/v1/me"] = answer
        assert said in self.one_line(run)

    def test_of_a_name_or_an_id(self, run):
        assert "Connected: production." in self.one_line(run, CREATE.replace("production", "staging"))
        for line in ("pause 99", "retry 99", "cancel 99 --chain", "pace 99 --try-first 1"):
            assert " 99. Its id is the number in the address" in self.one_line(run, line)

    def test_of_an_address(self, run):
        assert "should look like https://" in self.one_line(run, "list --server ada:s3cret@localhost")
        assert "Cannot reach" in self.one_line(run, f"--server http://127.0.0.1:{free_port()} status 1 --wait")
        with WebServer() as stranger:
            assert "not as backfillwatch does" in self.one_line(run, f"list --server {stranger.url}")
        assert "works only on the local data" in self.one_line(run, "sync")


def test_a_remote_command_stores_nothing(tmp_path):
    done = Product(tmp_path).run(
        "list", BACKFILLWATCH_SERVER=f"http://127.0.0.1:{free_port()}", BACKFILLWATCH_TOKEN="a"
    )
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])


def test_help_imports_no_large_library():
    script = "import sys; from dashboard.cli import entry; entry._parser(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"django", "pydantic", "httpx", "sqlalchemy", "celery"} & set(loaded) == set()
