"""A deployment's history is of one Airflow, wherever that Airflow moves."""

import io
import shutil
from dataclasses import replace
from datetime import timedelta

import pytest
from django.utils import timezone

from backfills.models import Action, Backfill, Deployment, Silence, Subscription, Webhook
from dashboard.cli import main
from scheduler.connecting import AnotherAirflow, Connection, connect, save
from scheduler.loops import mirror, prune
from tests.support.airflow_database import AirflowDatabase, expected_findings
from tests.support.alerting import subscribe
from tests.support.fake_airflow import URL, day
from tests.support.mirroring import comparable
from tests.support.pages import words

pytestmark = pytest.mark.django_db

NEW_API = {"api_url": "http://127.0.0.1:1", "api_password": "password"}


@pytest.fixture
def elsewhere(tmp_path):
    return AirflowDatabase(f"sqlite:///{tmp_path / 'elsewhere.db'}")


def stored():
    return list(Deployment.objects.values()), list(Backfill.objects.values())


def test_the_form_asks_and_stores_nothing(restore, elsewhere, admin_client):
    url, before = f"/deployments/{restore('af332_2_open').deployment.pk}/", stored()
    fields = {"database_url": elsewhere.load("af321_2_open").url, "is_watch_only": "on"}

    for headers in ({}, {"HX-Request": "true"}):
        html = admin_client.post(url, fields, headers=headers).text
        assert "is another Airflow" in html and "37 backfills" in html and 'name="accepts_another_airflow"' in html

    assert stored() == before
    assert "accepts_another_airflow" not in admin_client.get(url).text


@pytest.mark.both_databases
@pytest.mark.parametrize("few_rows", [10, 2000])
def test_if_it_is_meant_histories_do_not_mix_and_no_recovery_is_mailed(
    watch, elsewhere, admin_client, post, monkeypatch, few_rows
):
    monkeypatch.setattr(prune, "FEW_ROWS", few_rows)
    old = watch("af332_2_open").deployment
    subscribe(deployment=old)
    subscribe("everything@example.com")
    Webhook.objects.create(name="chat", deployment=old, dag_pattern="none")
    Silence.objects.create(deployment=old, dag_pattern="none", expires_at=timezone.now() + timedelta(days=1))
    assert len(post.run(minutes=1)) == 2
    fields = {"database_url": elsewhere.load("af321_1_healthy").url, "accepts_another_airflow": "on"}

    answers = [words(admin_client.post(f"/deployments/{old.pk}/", fields, follow=True).text) for _ in range(2)]
    new = Deployment.objects.get(name="production")
    mirror.sync(new)
    mailed = post.subjects(minutes=30)
    for pk in prune.due_ids():
        prune.step(pk)

    assert "Connected production: Airflow 3.2" in answers[0] and "already been removed or replaced" in answers[1]
    assert "the history starts afresh" in answers[0]
    assert mailed == post.subjects(minutes=60) == []
    assert Backfill.objects.count() == new.backfills.in_airflow().count() == 22
    assert comparable(each.as_json() for each in new.findings.all()) == comparable(expected_findings("af321_1_healthy"))
    assert [model.objects.filter(deployment=new).count() for model in (Subscription, Webhook, Silence)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("typed", "flags", "status"), [(None, [], 2), ("n\n", [], 2), ("y\n", [], 0), (None, ["--yes"], 0)]
)
def test_the_command_asks(watch, elsewhere, capsys, monkeypatch, typed, flags, status):
    watch("af332_2_open")
    keyboard = io.StringIO(typed)
    keyboard.isatty = lambda: typed is not None
    monkeypatch.setattr("sys.stdin", keyboard)

    assert main(["connect", "production", "--database", elsewhere.load("af321_7_natural_large").url, *flags]) == status

    assert "is another Airflow" in capsys.readouterr().err
    assert Backfill.objects.count() == (37 if status else 0)


def test_an_empty_airflow_is_another(restore, elsewhere):
    restore("af332_2_open")
    with pytest.raises(AnotherAirflow):
        connect(Connection("production", elsewhere.load("af332_2_open", rows=False).url))


@pytest.mark.parametrize(
    ("snapshot", "statements"),
    [
        ("af332_2_open", []),
        ("af332_1_healthy", []),
        ("af332_5_part_repaired", []),
        ("af332_2_open", ["DELETE FROM dag_run", "DELETE FROM log"]),
        ("af332_2_open", ["DELETE FROM backfill", "DELETE FROM dag_run WHERE id < 300"]),
    ],
    ids=["moved", "from a backup", "gone on meanwhile", "purged", "with no backfill left"],
)
def test_the_same_airflow_is_not_asked_about(restore, elsewhere, snapshot, statements):
    watched = restore("af332_2_open")
    elsewhere.shift = watched.airflow.shift
    elsewhere.load(snapshot).sql(*statements)

    moved = connect(Connection("production", elsewhere.url))

    assert (moved.pk, moved.database_label, moved.backfills.count()) == (watched.deployment.pk, elsewhere.url, 37)


def test_a_deployment_that_has_seen_nothing_has_nothing_to_mix(airflow_db, elsewhere):
    first = connect(Connection("production", airflow_db.load("af332_6_natural_two_schedulers").url))
    assert connect(Connection("production", elsewhere.load("af321_7_natural_large").url)).pk == first.pk


class TestWithTheApi:
    @pytest.fixture
    def used(self, fake):
        fake.run_to(fake.launch(), "success")
        return fake

    def become_another(self, airflow):
        """With the same DAG, dates and ids."""
        for run in airflow.runs.values():
            run.queued_at, run.start_date = run.queued_at + timedelta(seconds=1), None
        airflow.backfills[0].created_at += timedelta(seconds=1)

    @pytest.mark.parametrize("drops_database", [False, True])
    def test_the_same_airflow_at_a_new_port_or_with_a_new_password(self, used, drops_database):
        for changes in ({"drops_database": drops_database}, NEW_API, {"api_password": "new"}):
            assert connect(Connection("production", **changes)).pk == used.deployment.pk

    def test_another_api_beside_the_same_database(self, used):
        self.become_another(used.airflow)
        before = stored()

        with pytest.raises(AnotherAirflow, match="two different Airflows"):
            connect(Connection("production", **NEW_API))
        assert stored() == before

    def test_accepting_another_api_keeps_the_databases_history_and_says_what_was_accepted(self, used):
        used.launch(mode="ordered", from_date="2025-02-01", to_date="2025-02-09")
        self.become_another(used.airflow)
        used.airflow.runs = {key: run for key, run in used.airflow.runs.items() if run.logical_date < day(20)}
        with pytest.raises(AnotherAirflow, match=r"keeps its history.*sent to that API: 1 ordered backfill\."):
            save(Connection("production", **NEW_API))

        kept, caveat = save(Connection("production", **NEW_API, accepts_another_airflow=True))

        assert (kept.pk, kept.backfills.count(), kept.api_url) == (used.deployment.pk, 2, NEW_API["api_url"])
        assert "two different Airflows" in caveat and "Connected" not in caveat

    def test_a_yes_to_a_mismatch_is_no_yes_to_losing_the_history(self, used, elsewhere, admin_client):
        self.become_another(used.airflow)
        url, fields = f"/deployments/{used.deployment.pk}/", {**NEW_API, "api_username": "admin"}
        assert 'name="keeps_history" value="True"' in admin_client.post(url, fields).text
        fields |= {"accepts_another_airflow": "on", "keeps_history": "True"}
        fields["database_url"] = elsewhere.load("af332_6_natural_two_schedulers").url

        asked = admin_client.post(url, fields, headers={"HX-Request": "true"}).text

        assert "its history is deleted" in asked and 'name="keeps_history" value="False"' in asked
        assert " checked" not in asked and Backfill.objects.count() == 1
        done = admin_client.post(url, fields | {"keeps_history": "False"}, follow=True).text
        assert "starts afresh" in done and "two different Airflows" in done and not Backfill.objects.exists()

    def test_a_new_deployment_of_two_airflows_is_asked_about_once(self, used, elsewhere):
        given = Connection("staging", elsewhere.load("af332_6_natural_two_schedulers").url, URL, "admin", "password")
        with pytest.raises(AnotherAirflow, match="two different Airflows"):
            connect(given)
        assert Deployment.objects.count() == 1

        meant = connect(replace(given, accepts_another_airflow=True))
        assert connect(replace(given, api_password="new")).pk == meant.pk

    def test_another_api_alone_ends_the_work_and_keeps_the_audit_log(self, used):
        used.launch(mode="ordered", from_date="2025-02-01", to_date="2025-02-09")
        connect(Connection("production", drops_database=True))
        self.become_another(used.airflow)
        writes = list(used.airflow.writes)

        with pytest.raises(AnotherAirflow, match=r"is another Airflow.*stops: 1 ordered backfill\."):
            connect(Connection("production", **NEW_API))
        new = connect(Connection("production", **NEW_API, accepts_another_airflow=True))
        used.airflow.schedule()
        used.work()

        assert used.airflow.writes == writes and not new.backfills.exists()
        assert [each.deployment_name for each in Action.objects.all()] == ["production"] * 2

    def test_a_database_that_lags_behind_its_api(self, used):
        used.airflow.add_run(day(40))
        assert connect(Connection("production", **NEW_API)).pk == used.deployment.pk

    def test_what_a_user_may_not_see_proves_nothing(self, used):
        used.airflow.refused["dagRuns"] = 403
        assert connect(Connection("production", **NEW_API)).pk == used.deployment.pk

    def test_a_database_added_to_the_api_must_be_its_own(self, used, elsewhere):
        connect(Connection("production", drops_database=True))
        with pytest.raises(AnotherAirflow):
            connect(Connection("production", elsewhere.load("af332_6_natural_two_schedulers").url))

        shutil.copy(used.database.engine.url.database, elsewhere.engine.url.database)
        assert connect(Connection("production", elsewhere.url)).pk == used.deployment.pk
