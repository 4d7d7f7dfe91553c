"""What the form, the preview, the command line and the API say of a plan."""

import json
import re
from html import unescape

import httpx
import pytest

from backfills import actions
from backfills.models import Action, Plan
from backfills.planning import date_list, request
from backfills.planning.dates import Span
from dashboard.cli import main
from scheduler.loops import plan as plan_loop
from tests.support.fake_airflow import day
from tests.support.pages import page, words
from tests.support.zoned_airflow import zoned_rig

FORM = "/backfills/new/"
NEW_YORK, SEOUL = "America/New_York", "Asia/Seoul"
REQUEST = {"deployment": "production", "dag": "orders", "from_date": "2025-01-01", "to_date": "2025-01-05"}
CREATE = ("create", "production", "orders", "--from", "2025-01-01", "--to", "2025-01-05", "--dry-run")


@pytest.fixture
def in_seoul(request, db):
    return zoned_rig(request, zone=SEOUL)


@pytest.fixture
def reader(admin_client):
    """Someone who has set New York as their display zone."""
    admin_client.post("/preferences/", {"zone": NEW_YORK, "theme": "system"})
    assert f">{NEW_YORK}</a>" in page(admin_client, "/account/")
    return admin_client


def shown(client, plan):
    return page(client, f"/plans/{plan.pk}/")


def table(html):
    return [
        [words(cell) for cell in re.findall(r"<t[dh]>(.*?)</t[dh]>", row)] for row in re.findall("<tr>.*?</tr>", html)
    ]


def zone_field(html):
    return re.search(r'name="zone" value="(.*?)"', html)[1]


def send(client, url, fields):
    """Sends the form, lets the plan be built, and returns the page that this ends on."""
    address = client.post(url, fields)["Location"]
    plan_loop.step(Plan.objects.latest("pk").pk)
    return client.get(address, follow=True).content.decode()


def offer_in(html):
    return unescape(re.search('formaction="(.*?)"', html)[1])


class TestTheFormsZone:
    def test_it_is_the_dags_and_never_the_readers(self, reader, in_seoul):
        assert zone_field(page(reader, FORM)) == "UTC"
        assert zone_field(page(reader, FORM, dag="orders")) == SEOUL
        assert zone_field(page(reader, FORM, dag="orders", zone="UTC")) == "UTC"

    def test_left_blank_it_is_the_dags(self, reader, in_seoul):
        reader.post(FORM, REQUEST | {"zone": " "})
        assert Plan.objects.get().typed["zone"] == SEOUL

    def test_a_plan_from_the_command_line_keeps_utc(self, reader, in_seoul):
        assert zone_field(page(reader, FORM, plan=in_seoul.plan().pk)) == "UTC"

    def test_a_blocked_form_offers_it_too(self, reader, in_seoul):
        html = send(reader, FORM, {"dag": "orders", "mode": "ordered", "dates": "2025-01-02 00:00", "zone": "UTC"})
        assert "has no finished period" in html and f"Use {SEOUL}</button>" in html


class TestThePreview:
    def test_dates_are_the_dags_whatever_the_readers_zone(self, reader, fake):
        html = shown(reader, fake.plan(mode="ordered", dates="2025-12-01, 2025-12-05", zone=NEW_YORK))

        assert table(html) == [
            ["Dates in UTC", "How many", "What happens"],
            ["2025-12-02", "1", "create"],
            ["2025-12-06", "1", "create"],
        ]
        assert 'title="1: 2025-12-02, create"' in html and "Use UTC</a>" in html

    def test_ds_is_listed_where_it_is_another_day(self, reader, in_seoul):
        html = shown(reader, in_seoul.plan(zone=SEOUL))

        assert table(html) == [
            [f"Dates in {SEOUL}", "ds", "How many", "What happens"],
            ["2025-01-01 to 2025-01-05", "2024-12-31 to 2025-01-04", "5", "create"],
        ]
        assert 'title="1: 2025-01-01 (ds 2024-12-31), create"' in html

    def test_every_date_of_a_long_list_can_be_read(self, reader, fake):
        dates = [f"{day(number):%Y-%m-%d}" for number in range(1, 60, 2)]
        rows = table(shown(reader, fake.plan(mode="ordered", dates="\n".join(dates))))
        assert [row[0] for row in rows if row[2] == "create"] == dates

    @pytest.mark.parametrize(
        ("typed", "rule", "limit"),
        [
            ({"mode": "ordered", "max_active_runs": "1"}, "stops after 1 failure", 1),
            ({"mode": "ordered", "max_active_runs": "1", "stop_after_failures": "0"}, "never stops", 0),
            ({"mode": "ordered", "stop_after_failures": "3"}, "stops after 3 failures", 3),
            ({"mode": "ordered"}, "never stops", 0),
            ({"max_active_runs": "1"}, "never stops", 0),
        ],
    )
    def test_the_stop_rule_is_shown_and_is_the_one_launched(self, reader, fake, api, typed, rule, limit):
        plan = fake.plan(**typed)

        assert f"<dt>On failure</dt><dd>{rule}</dd>" in shown(reader, plan)
        assert api.get(f"/plans/{plan.pk}")["stop_after_failures"] == plan.as_json()["stop_after_failures"] == limit
        assert (fake.launch(**typed).stop_after_failures or 0) == limit

    def test_marking_does_not_say_create(self, reader, fake, capsys):
        fake.airflow.add_run(day(2), "failed")
        plan = fake.plan(mode="mark_success", reprocess="failed")
        assert main([*CREATE, "--mark-success", "--reprocess", "failed"]) == 0

        html = re.sub('class=".*?"', "", shown(reader, plan))
        for text in (html, capsys.readouterr().out):
            assert "mark successful (had failed)" in text and not re.search("creat|re-run", text, re.IGNORECASE)
        assert [run["step"] for run in plan.as_json()["runs"][:2]] == ["create", "rerun"]

    def test_what_a_list_left_out_is_told(self, reader, fake, monkeypatch):
        read = date_list.DateList([Span(day(1), day(1))], ["Line 1 (<b>) was left out.", "Column 2 was left out."])
        monkeypatch.setattr(request, "read_list", lambda *given: read)
        html = shown(reader, fake.plan(mode="ordered", dates="a list"))
        assert "Line 1 (&lt;b&gt;) was left out.<br>Column 2 was left out." in html

    def test_a_stored_plan_whose_list_no_longer_reads_opens_and_runs_what_it_showed(self, reader, fake, api):
        plan = fake.plan(mode="ordered", dates="2025-01-02\n2025-01-04")
        plan.typed["dates"] += "\n2025-13-45"
        plan.save()

        assert "Launch 2 runs" in shown(reader, plan) and api.get(f"/plans/{plan.pk}")["state"] == "ready"
        fake.run_to(fake.finish(actions.launch(plan, user="admin")).backfill, "success")
        assert fake.airflow.started == [day(2), day(4)]

    def test_ordered_is_suggested_at_a_cap_of_one_only_if_it_would_pass(self, reader, fake):
        assert "Use ordered" in shown(reader, fake.plan(max_active_runs="1"))
        fake.airflow.dag["start_date"] = day(3)
        assert "Use ordered" not in shown(reader, fake.plan(max_active_runs="1"))


class TestWhatBecameOfTheLaunch:
    def test_under_way_and_then_done(self, reader, fake):
        action = fake.request_launch()
        url = f"/plans/{action.plan_id}/"
        before = reader.get(url)
        assert "is being launched" in before.content.decode()

        fake.finish(action)

        assert "has been launched" in reader.get(url, headers={"X-Revision": before["X-Revision"]}).content.decode()

    def test_refused_because_airflow_changed(self, reader, fake):
        action = fake.request_launch()
        fake.airflow.add_run(day(2))
        fake.finish(action)

        html = shown(reader, action.plan)

        assert "has been launched" not in html and "so nothing was launched" in html
        assert f'href="/plans/{action.plan.replacement.pk}/">Review the new plan' in html

    def test_refused_by_airflow(self, reader, fake):
        action = fake.request_launch()
        fake.airflow.refused["POST /backfills$"] = 403
        fake.finish(action)
        assert f"Its launch failed. {action.message}" in unescape(words(shown(reader, action.plan)))

    def test_waiting_for_an_answer(self, reader, fake):
        action = actions.launch(fake.plan(), user="admin")
        Action.objects.update(state="asking", message="Send it again?")
        assert "stopped to ask: Send it again?" in shown(reader, action.plan)


class TestBlockedPlans:
    def test_an_offer_keeps_what_was_typed_since(self, reader, fake):
        fake.airflow.add_run(day(1), "failed")
        fields = REQUEST | {"to_date": "2025-01-01", "reprocess": "none"}
        offer = offer_in(send(reader, FORM, fields))

        assert "Launch 1 run" in send(reader, offer, fields | {"note": "typed since"})

        assert Plan.objects.latest("pk").typed.items() >= {"note": "typed since", "reprocess": "failed"}.items()

    def cancelled_days(self, client, fake, *days):
        """Picks days in the calendar, and follows the first offer."""
        fake.failing = None
        fake.launch()
        fake.airflow.control(1, "cancel")
        fake.sync()
        fields = {"dag": "orders", "mode": "ordered", "dates": ", ".join(days)}
        assert f"\n{fields['dates']}</textarea>" in page(client, FORM, dag="orders", day=list(days))
        return send(client, offer_in(send(client, FORM, fields)), fields), fields | {"reprocess": "failed"}

    def test_cancelled_days_from_the_calendar_run_again(self, reader, fake):
        html, fields = self.cancelled_days(reader, fake, "2025-01-02", "2025-01-03")
        assert "Use native, 2025-01-02 to 2025-01-03" in html

        assert "Launch 2 runs" in send(reader, offer_in(html), fields)

        fake.failing = ()
        action = fake.finish(actions.launch(Plan.objects.latest("pk"), user="admin"))
        fake.run_to(action.backfill, "success")
        assert fake.airflow.started == [day(2), day(3)]

    def test_scattered_ones_are_sent_to_retry(self, reader, fake):
        html, _ = self.cancelled_days(reader, fake, "2025-01-02", "2025-01-04")
        url = httpx.URL(re.search('href="([^"]*)">Retry them there', html)[1])

        confirmation = page(reader, url.path, **url.params)
        reader.post(url.path, {"pick": re.search('name="pick" value="(.*?)"', confirmation)[1]})

        fake.failing = ()
        fake.until("both days", lambda: fake.airflow.started == [day(2), day(4)])

    def test_a_viewer_reads_it(self, client_as, fake):
        fake.airflow.add_run(day(1), "failed")
        html = shown(client_as("viewer"), fake.plan(to_date="2025-01-01"))
        assert "Nothing is left to run" in html and "2025-01-01</dd>" in html and FORM not in html


class TestScripts:
    def test_the_command_line_names_the_zone_ds_and_the_stop_rule(self, in_seoul, capsys):
        assert main([*CREATE, "--ordered", "--max-active-runs", "1"]) == 0

        out = capsys.readouterr().out
        assert "5 create: 2025-01-02 00:00+09:00 to 2025-01-06 00:00+09:00 (ds 2025-01-01 to 2025-01-05)" in out
        assert f"Dates are in {SEOUL}, the DAG's time zone." in out and "On failure: stops after 1 failure." in out
        assert "Warning: The dates were read in UTC" in out and f"--timezone {SEOUL}" in out

    def test_a_blocked_command_has_the_warning_too(self, in_seoul, capsys):
        command = [*CREATE[:3], "--from", "2025-01-02 00:00", "--to", "2025-01-02 00:00"]
        assert main(command) == 2
        assert f"--timezone {SEOUL}" in capsys.readouterr().out
        assert main([*command, "--format", "json"]) == 2
        assert json.loads(capsys.readouterr().out)["warnings"][0]["offer"] == {"zone": SEOUL}

    def planned(self, api, body):
        plan_loop.step(number := api.post("/plans", body)["id"])
        return api.get(f"/plans/{number}")

    def test_the_api_keeps_utc_and_its_offers_can_be_sent_back(self, in_seoul, api):
        in_seoul.airflow.dag["start_date"] = day(9)
        body = {"deployment": "production", "dag_id": "orders", "mode": "ordered", "dates": ["2025-01-02"]}
        body |= {"stop_after_failures": 2}

        plan = self.planned(api, body)

        assert (plan["dag_zone"], plan["warnings"][0]["offer"]) == (SEOUL, {"zone": SEOUL})
        plan = self.planned(api, body | plan["blockers"][0]["offer"] | plan["warnings"][0]["offer"])
        assert plan["state"] == "ready"
        assert [run["ds"] for run in api.get(f"/plans/{plan['id']}/runs")["items"]] == ["2025-01-01"]
