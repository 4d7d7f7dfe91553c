"""Signing in through a real provider. tests/live/test_teams.py does the same in Chromium."""

import httpx
import pytest
from django.contrib.auth.models import User
from django.test import Client

from backfills.errors import PlainError
from backfills.models import Team
from dashboard.config import sso
from dashboard.demo.local_airflow import free_port
from tests.support.people import ApiClient, make_user
from tests.support.product import PASSWORD
from tests.support.provider import provider as start_provider

pytestmark = pytest.mark.servers


@pytest.fixture(scope="module")
def running_provider():
    with start_provider() as running:
        yield running


@pytest.fixture
def provider(running_provider, db, settings, monkeypatch):
    for name, value in running_provider.env.items():
        monkeypatch.setenv(name, value)
    settings.BACKFILLWATCH_OIDC = sso.provider()
    Team.objects.create(name="sales", role="operator", dag_patterns=["orders"], provider_groups=["sales"])
    return running_provider


def way_back(client, then="/dags/", **answer):
    there = client.get("/login/sso/", {"next": then})["Location"]
    return httpx.post(there, data=answer).headers["Location"]


def sign_in(subject, then="/dags/"):
    client = Client()
    return client.get(way_back(client, then, sub=subject))


def test_groups_give_roles_and_teams_anew_at_each_sign_in(provider):
    provider.describe("ada", groups=["sales", "managers", "unknown"])
    assert sign_in("ada")["Location"] == "/dags/"
    api = ApiClient(User.objects.get(email="ada@example.com"))
    assert api.get("/me").items() >= {"username": "ada", "role": "operator"}.items()
    assert api.get("/me")["teams"] == ["sales"]

    provider.describe("ada", groups=["platform"])
    sign_in("ada")
    assert (api.get("/me")["role"], api.get("/me")["teams"]) == ("admin", [])

    provider.describe("ada", groups=[])
    refused = sign_in("ada")
    assert refused.status_code == 403 and "None of your groups" in refused.text
    api.get("/me", expect=403)


@pytest.mark.parametrize(("claims", "said"), [({"groups": ["other"]}, "None of your"), ({}, "no “groups” claim")])
def test_someone_in_no_mapped_group_gets_nothing(provider, claims, said):
    provider.describe("bo", **claims)
    refused = sign_in("bo")
    assert said in refused.text and not User.objects.exists() and "_auth_user_id" not in refused.client.session


def test_a_local_user_is_never_taken_over(provider):
    local = make_user("superuser", name="admin")
    provider.describe("cy", preferred_username="Admin", email=local.email, groups=["analysts"])

    user = User.objects.get(pk=sign_in("cy").client.session["_auth_user_id"])

    assert (user.username, user.is_superuser, user.has_usable_password()) == ("Admin-2", False, False)
    assert User.objects.get(pk=local.pk).is_superuser


def test_a_deactivated_user_stays_out(provider):
    provider.describe("di", groups=["sales"])
    sign_in("di")
    User.objects.update(is_active=False)
    assert "deactivated" in sign_in("di").text


def test_only_the_browser_that_began_it_is_signed_in_and_it_stays_on_this_site(provider):
    provider.describe("ed", groups=["sales"])
    assert "begun in another browser" in Client().get(way_back(Client(), sub="ed")).text
    assert sign_in("ed", then="https://example.com/")["Location"] == "/"


def test_a_provider_that_refuses_or_is_down_is_named(provider, client, settings, monkeypatch):
    assert "did not let you in" in client.get(way_back(client, action="deny")).text
    monkeypatch.setenv("BACKFILLWATCH_OIDC_ISSUER", f"http://127.0.0.1:{free_port()}")
    settings.BACKFILLWATCH_OIDC = sso.provider()
    assert "provider cannot be reached" in client.get("/login/sso/").text


def test_local_sign_in_can_be_switched_off(provider, client, settings):
    make_user("admin")
    settings.BACKFILLWATCH_LOCAL_SIGN_IN = False

    for url in ("/login/", "/admin/login/"):
        client.post(url, {"username": "admin", "password": PASSWORD})

    assert "_auth_user_id" not in client.session and 'name="password"' not in client.get("/login/").text


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({"OIDC_CLIENT_ID": "a"}, "needs BACKFILLWATCH_OIDC_ISSUER"),
        ({"OIDC_ISSUER": "http://login.example.com", "OIDC_CLIENT_ID": "a"}, "Only loopback may use http"),
        ({"LOCAL_SIGN_IN": "off"}, "nobody could sign in"),
    ],
)
def test_settings_that_cannot_work_are_refused(monkeypatch, env, said):
    for name, value in env.items():
        monkeypatch.setenv(f"BACKFILLWATCH_{name}", value)
    with pytest.raises(PlainError, match=said):
        sso.provider()
        sso.allows_local_sign_in()
