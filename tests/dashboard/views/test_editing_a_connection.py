"""Watch-only needs no Airflow, no secret is dropped unasked, and "Connected" is said only where it is true."""

from pathlib import Path

import pytest
from django.utils import timezone

from backfills.models import Credentials, Deployment
from dashboard.cli import main
from scheduler import tasks
from scheduler.connecting import BadConnection, Connection, connect
from scheduler.loops import api_check
from tests.support.fake_airflow import URL
from tests.support.pages import page, words

AS_SHOWN = {"api_url": URL, "api_username": "admin"}


def edit(client, **fields):
    return words(client.post(f"/deployments/{Deployment.objects.get().pk}/", fields, follow=True).text)


def check_the_api():
    Deployment.objects.update(api_check_due_at=timezone.now())
    for pk in api_check.due_ids():
        tasks.TASKS[api_check](pk)


def try_from_the_admin_site(client):
    fields = {"action": "test_connection", "_selected_action": Deployment.objects.get().pk}
    return words(client.post("/admin/backfills/deployment/", fields, follow=True).text)


@pytest.fixture(params=["unreachable", "undecryptable"])
def broken(request, fake):
    if request.param == "unreachable":
        Path(fake.database.engine.url.database).unlink()
        fake.airflow.refused[""] = 503
    else:
        Deployment.objects.update(sealed_credentials="sealed with another key")
    fake.airflow.requests.clear()
    return fake


class TestWatchOnly:
    def test_by_the_form(self, broken, admin_client):
        before = Deployment.objects.values("sealed_credentials", "database_label", "cursor").get()

        assert "production is now watch-only" in edit(admin_client, **AS_SHOWN, is_watch_only="on")
        assert broken.airflow.requests == []
        assert "is watch-only. Its connection failed the test" in edit(admin_client, **AS_SHOWN, is_watch_only="on")

        assert Deployment.objects.filter(is_watch_only=True).values(*before).get() == before

    def test_by_the_command(self, broken, capsys):
        assert [main(["connect", "production", "--watch-only"]) for _ in range(2)] == [0, 0]
        assert Deployment.objects.get().is_watch_only and "Connected" not in capsys.readouterr().out

    def test_with_a_change_that_fails_it_says_that_nothing_was_set(self, broken, admin_client):
        shown = edit(admin_client, **AS_SHOWN, api_password="new", is_watch_only="on")
        assert "Watch-only was not set either" in shown and not Deployment.objects.get().is_watch_only

    def test_it_is_lifted_only_when_asked(self, fake):
        connect(Connection("production", is_watch_only=True))
        assert connect(Connection("production", api_password="new")).is_watch_only
        assert not connect(Connection("production", is_watch_only=False)).is_watch_only


class TestAnApiWithNoCredentials:
    @pytest.fixture
    def locked(self, fake):
        fake.airflow.refused["GET /dags"] = 401
        return fake

    def test_the_form_the_page_and_the_admin_site_say_what_it_can_do(self, locked, admin_client, api):
        shown = edit(admin_client, api_url=URL)

        assert "serves only for links" in shown and "No API credentials: takes no writes" in shown
        assert "Connected" not in shown
        assert "The API of production failed. It has no credentials" in try_from_the_admin_site(admin_client)
        assert "has no API credentials" in api.get("/deployments/production")["write_refusal"]

    def test_the_command_keeps_the_address_for_links(self, locked, capsys):
        assert main(["connect", "other", "--database", locked.database.url, "--api", URL]) == 0

        said = capsys.readouterr().out
        assert "serves only for links" in said and "Connected" not in said
        assert Deployment.objects.get(name="other").api_url == URL

    def test_it_is_not_enough_by_itself(self, locked):
        with pytest.raises(BadConnection, match="the API needs a user and password"):
            connect(Connection("other", api_url=URL))

    def test_one_that_wants_none_is_connected(self, fake, admin_client):
        assert "Connected production" in edit(admin_client, api_url=URL)
        assert "The API of production answers" in try_from_the_admin_site(admin_client)

    def test_one_that_was_stored_untested_is_found_out(self, locked, admin_client):
        deployment = Deployment.objects.get()
        deployment.credentials = Credentials(deployment.credentials.database_url)
        deployment.api_username = deployment.api_state = ""
        deployment.save()
        assert "Connected" not in page(admin_client, "/deployments/")

        check_the_api()
        locked.airflow.refused["GET /dags"] = 503
        check_the_api()

        assert "for links only" in page(admin_client, "/deployments/")

    def test_a_worker_with_a_token_command_may_write(self, locked, monkeypatch):
        assert connect(Connection("production", api_username="")).write_refusal
        monkeypatch.setenv("BACKFILLWATCH_TOKEN_COMMAND_PRODUCTION", "echo t0ken")
        locked.airflow.refused.clear()

        api_check.step(*api_check.due_ids())

        assert not Deployment.objects.get().write_refusal and api_check.due_ids() == []


@pytest.mark.both_databases
def test_credentials_that_stop_working_are_noticed(fake, admin_client, api):
    assert "Connected" in page(admin_client, "/deployments/") and api_check.due_ids() == []

    fake.airflow.refused["GET /dags"] = 401
    check_the_api()
    shown = page(admin_client, "/deployments/")
    assert "Connected" not in shown and "did not accept the token" in shown
    assert api.get("/deployments/production")["api_state"] == "fails"

    fake.airflow.refused.clear()
    check_the_api()
    assert "Connected" in page(admin_client, "/deployments/")


def test_a_new_address_neither_gets_the_token_nor_drops_it(fake, admin_client):
    connect(Connection("production", api_token="t0ken"))
    fake.airflow.requests.clear()

    assert "The stored token is not sent to a new address" in edit(admin_client, api_url="http://127.0.0.1:1")
    assert main(["connect", "production", "--api", "http://127.0.0.1:1"]) == 2

    assert fake.airflow.requests == [] and Deployment.objects.get().credentials.token == "t0ken"
    assert "Connected production" in edit(admin_client, api_url="http://127.0.0.1:1", api_token="t0ken")


def test_what_cannot_be_decrypted_is_asked_for_and_not_dropped(fake, admin_client):
    connect(Connection("production", api_token="t0ken"))
    Deployment.objects.update(sealed_credentials="sealed with another key")
    database = {"database_url": fake.database.url}

    assert "database address cannot be decrypted" in edit(admin_client, api_url=URL, api_token="t0ken")
    assert "token cannot be decrypted" in edit(admin_client, api_url=URL, **database)
    assert "Connected production" in edit(admin_client, api_url=URL, api_token="t0ken", **database)


class TestDroppingTheDatabase:
    def test_a_blank_keeps_it_and_the_form_says_so(self, fake, admin_client):
        shown = words(page(admin_client, f"/deployments/{fake.deployment.pk}/"))
        assert "blank to keep the stored one" in shown and "blank to use the API alone" not in shown
        edit(admin_client, **AS_SHOWN)
        assert not Deployment.objects.get().is_api_only

    @pytest.mark.parametrize("by_form", [True, False])
    def test_the_history_goes_on_by_the_api(self, fake, admin_client, by_form):
        backfill = fake.run_to(fake.launch(), "success")
        if by_form:
            edit(admin_client, **AS_SHOWN, drops_database="on")
        else:
            assert main(["connect", "production", "--no-database"]) == 0
        fake.sync()

        deployment = Deployment.objects.get()
        assert deployment.is_api_only and deployment.credentials == Credentials(password="password")
        assert list(deployment.backfills.in_airflow()) == [backfill]

    def test_it_needs_a_working_api_and_no_database_address(self, fake, admin_client):
        assert "API or database is needed" in edit(admin_client, drops_database="on")
        assert "not both" in edit(admin_client, **AS_SHOWN, drops_database="on", database_url=fake.database.url)
        assert Deployment.objects.get().database_label
