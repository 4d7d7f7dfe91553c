import json
import re
from html import unescape

import pytest
from django.utils import timezone

from backfills.models import Backfill, Inquiry, TaskTry
from backfills.models.inquiry import Answer
from backfills.progress import stored_tasks, verdict
from backfills.progress.report import report_of
from backfills.progress.stored_tasks import Column
from backfills.progress.task_matrix import RunState
from backfills.progress.task_states import TaskCell
from dashboard.cli import entry
from tests.support.fake_airflow import day
from tests.support.pages import page, words
from tests.support.tasking import Tasking

FAILED = {"state": "failed", "transform": "failed", "tidy": "upstream_failed"}
HOSTILE = "<img src=x> [a](http://b) `c` *d* _e_\n# f"


def url(backfill, part=""):
    return f"/backfills/{backfill.pk}/{part}"


def names(html):
    return [words(each) for each in re.findall(r'task-label depth-.">(.*?)<div class="task-cells', html, re.DOTALL)]


@pytest.fixture
def backfill(fake):
    return Tasking(fake).finished({}, FAILED, FAILED, {"transform": "failed"}, note=HOSTILE, conf='{"key": "hunter2"}')


def test_a_verdict_is_not_final_if_the_tasks_were_read_while_it_was_being_worked_out(fake, monkeypatch):
    backfill = Tasking(fake).finished({})
    backfill.runs.update(tasks_due=True)

    def report_and_then_finish_reading(each):
        report = report_of(each)
        backfill.runs.update(tasks_due=False)
        return report

    monkeypatch.setattr(verdict, "report_of", report_and_then_finish_reading)
    during, after = (verdict.standing_of(Backfill.objects.get()) for _ in range(2))

    assert "Not all of its tasks have been read" in during.lines[-1]
    assert (during.verdict, during.is_final, after.verdict, after.is_final) == ("check", False, "right", True)


class TestTheMatrix:
    def test_one_glance_names_the_task_and_its_dates(self, admin_client, backfill):
        assert names(page(admin_client, url(backfill))) == [
            "extract",
            "transform failed on 3 dates: 2-4 January",
            "tidy",
        ]

    def test_a_group_is_folded_and_tells_of_its_worst(self, admin_client, fake):
        graph = {"z_first": ["g.b"], "g.b": ["g.a"], "g.a": ["a_last"], "a_last": []}
        inside = {"children": {name: ["operator", name] for name in ("g.a", "g.b")}}
        backfill = Tasking(fake, graph, task_group={"children": {"g": ["taskgroup", inside]}}).finished(
            {"g.a": "failed"}
        )

        assert names(page(admin_client, url(backfill))) == [
            "z_first",
            "g 2 tasks g.a failed on 1 date: 1 January",
            "a_last",
        ]
        assert names(page(admin_client, url(backfill), open="g"))[1:4] == [
            "g 2 tasks",
            "g.b",
            "g.a failed on 1 date: 1 January",
        ]

    def test_two_hundred_tasks_by_many_dates_stay_a_few_rows(self, admin_client, fake):
        backfill = fake.launch(from_date="2023-01-01", to_date="2024-03-01")
        green = {f"task_{number:03}": TaskCell("s") for number in range(200)}
        columns = {
            ordinal: green | {"task_150": TaskCell("f")} if ordinal == 333 else green for ordinal in (1, 333, 426)
        }
        stored_tasks.Update({(backfill.pk, n): Column(RunState.OTHER, cells) for n, cells in columns.items()}).save()

        html = page(admin_client, url(backfill))

        assert names(html) == ["task_150 failed on 1 date: 29 November 2023", "199 other tasks"]
        assert html.count('<a class="cell task') == 2 * 43
        link = unescape(re.search(r'class="cell task failed" href="(.*?)"', html)[1])
        assert link == "?run=333&task=task_150" and "Ordinals 301–350" in admin_client.get(url(backfill, link)).text
        assert len(names(page(admin_client, url(backfill), open="*"))) == 200

    def test_a_cell_asks_for_its_log_and_shows_it_as_text(self, client_as, backfill):
        viewer, cell = client_as("viewer"), {"run": 1, "task": "extract"}
        html = page(viewer, url(backfill), **cell)
        assert "Try 1 succeeded" in words(html) and "Reading it" in html and "/tasks/extract" in html

        Inquiry.objects.update(
            is_due=False, answered_at=timezone.now(), stored_answer=Answer(lines=[HOSTILE]).to_stored()
        )
        html = page(viewer, url(backfill), **cell)

        assert "&lt;img src=x&gt;" in html and "<img src=x" not in html

    @pytest.mark.parametrize(
        "query",
        ["run=1&task=nope", "run=99&task=tidy", "task=tidy", "run=2&task=tidy&try=x", "open=%22&task=%22&run=1"],
    )
    def test_odd_addresses_give_a_page(self, admin_client, backfill, query):
        assert admin_client.get(url(backfill, f"?{query}")).status_code == 200

    def test_the_api_gives_the_same(self, api, backfill):
        TaskTry.objects.filter(task_id="transform").update(error="KeyError")
        answer = api.get(f"/backfills/{backfill.pk}/tasks")

        assert [each["task_id"] for each in answer["items"]] == ["extract", "transform", "tidy"] and answer[
            "is_complete"
        ]
        transform = answer["items"][1]
        assert (transform["counts"], transform["ordinals"]) == ({"failed": 3, "success": 1}, {"failed": [2, 3, 4]})
        assert [tuple(each.values()) for each in transform["failures"]] == [
            ("KeyError", [2, 3], False),
            ("KeyError", [4], True),
        ]


class TestTheReport:
    def test_every_form_says_the_same(self, admin_client, api, backfill, capsys, monkeypatch):
        monkeypatch.setattr("dashboard.cli.startup.start_django", lambda: None)
        TaskTry.objects.filter(task_id="transform").update(error="KeyError")
        saved = admin_client.get(url(backfill, "report.md")).text

        assert entry.main(["report", str(backfill.pk)]) == 0 and capsys.readouterr().out == saved
        assert saved in unescape(page(admin_client, url(backfill, "report/")))
        for line in (
            "# Backfill orders #1: Had failures",
            "- 2-3 January 2025 failed in task transform: KeyError",
            "- 4 January 2025 ended green, but failed in task transform: KeyError",
            "- DAG version 1: 4 runs, between 1 January 2025 and 4 January 2025.",
            "- Its conf sets key.",
        ):
            assert line in saved.splitlines()
        assert "by admin" in saved and "hunter2" not in saved
        assert entry.main(["report", str(backfill.pk), "--format", "json"]) == 0
        printed = json.loads(capsys.readouterr().out)
        assert printed["failed"] == api.get(f"/backfills/{backfill.pk}/report")["failed"] != []

    def test_a_persons_text_stays_text(self, admin_client, backfill):
        line = r"- Reason given: \<img src=x\> \[a\](http://b) \`c\` \*d\* \_e\_ # f"
        assert line in admin_client.get(url(backfill, "report.md")).text.splitlines()
        assert "<img src=x" not in page(admin_client, url(backfill, "report/"))

    def test_an_unfinished_backfills_is_not_final(self, api, fake):
        fake.failing = None
        assert not api.get(f"/backfills/{fake.launch().pk}/report")["is_final"]

    @pytest.mark.parametrize("number", ["999", "9" * 30])
    def test_an_unknown_id(self, db, capsys, monkeypatch, number):
        monkeypatch.setattr("dashboard.cli.startup.start_django", lambda: None)
        assert entry.main(["report", number]) == 2 and "There is no backfill" in capsys.readouterr().err


class TestNeedsAttention:
    @pytest.fixture
    def tasks(self, fake):
        return Tasking(fake)

    def is_listed(self, client):
        return "1 of its 2 runs failed" in words(page(client, "/"))

    def test_until_it_is_dismissed_and_again_after_a_new_failure(self, admin_client, fake, tasks):
        backfill = tasks.finished({}, FAILED | {"seconds": 0})
        assert self.is_listed(admin_client) and not backfill.findings.exists()

        for route, is_listed in (("dismiss", False), ("undismiss", True), ("dismiss", False)):
            admin_client.post(f"/backfills/{route}/", {"backfills": backfill.pk})
            assert self.is_listed(admin_client) == is_listed
        fake.airflow.clear(fake.airflow.run_on(day(2)))
        tasks.database.log("clear_dag_run", dag_id="orders", run_id=tasks.run(2, **FAILED).run_id)
        tasks.synced(backfill)

        assert self.is_listed(admin_client)

    def test_until_it_is_retried(self, admin_client, fake, tasks):
        fake.finish(fake.control(tasks.finished({}, FAILED), "retry"))
        assert not self.is_listed(admin_client) and Backfill.objects.get().is_active

    def test_a_bad_list_dismisses_nothing(self, admin_client, tasks):
        backfill = tasks.finished({}, FAILED)
        assert admin_client.post("/backfills/dismiss/", {"backfills": f"{backfill.pk},x"}).status_code == 400
        assert self.is_listed(admin_client)
