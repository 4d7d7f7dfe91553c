"""Signing in, passwords, tokens, and the headers that protect them."""

import re
from datetime import timedelta

import pytest
from axes.models import AccessAttempt
from django.core.cache import cache
from django.test import Client
from django.utils import timezone

from dashboard.models import ApiToken
from tests.support.pages import page
from tests.support.people import make_user
from tests.support.product import PASSWORD

NEW = {"new_password1": "another long one", "new_password2": "another long one"}

pytestmark = pytest.mark.django_db


def sign_in(password=PASSWORD, username="viewer", **extra):
    """302 if it worked, 200 if not, 429 if locked out."""
    return Client().post("/login/", {"username": username, "password": password}, **extra).status_code


class TestThrottling:
    @pytest.fixture(autouse=True)
    def user(self):
        make_user("viewer")

    def test_five_failures_lock_that_name_at_that_address_for_a_while(self):
        make_user("operator")
        assert [sign_in("wrong") for _ in range(5)] == [200, 200, 200, 200, 429]

        assert sign_in() == 429
        assert sign_in(username="operator") == sign_in(REMOTE_ADDR="127.0.0.2") == 302
        AccessAttempt.objects.update(attempt_time=timezone.now() - timedelta(minutes=16))
        assert sign_in() == 302

    @pytest.mark.parametrize(("proxies", "status"), [(0, 429), (1, 302)])
    def test_a_forwarded_address_counts_only_behind_a_proxy(self, settings, proxies, status):
        settings.BACKFILLWATCH_PROXIES = proxies
        for attempt in range(5):
            sign_in("wrong", HTTP_X_FORWARDED_FOR=f"127.0.1.{attempt}, 127.0.0.2")

        assert sign_in(HTTP_X_FORWARDED_FOR="127.0.0.2") == 429
        assert sign_in(HTTP_X_FORWARDED_FOR="127.0.0.3") == status

    @pytest.mark.parametrize("username", ["x" * 5000, "a\0b", ""], ids=["long", "nul", "empty"])
    def test_an_odd_name_is_a_failed_login(self, settings, username):
        settings.BACKFILLWATCH_PROXIES = 1
        assert sign_in(username=username, HTTP_X_FORWARDED_FOR="unknown") == 200


def test_changing_the_password_signs_other_browsers_out(client_as):
    here, there = client_as("viewer"), client_as("viewer")
    assert here.post("/account/password/", {"old_password": "wrong", **NEW}).status_code == 200

    assert here.post("/account/password/", {"old_password": PASSWORD, **NEW})["Location"] == "/account/"

    assert (here.get("/account/").status_code, there.get("/account/").status_code) == (200, 302)
    assert (sign_in(), sign_in(NEW["new_password1"])) == (200, 302)


def test_changing_the_address_needs_the_password(client_as):
    client = client_as("viewer")
    client.post("/account/", {"email": "new@example.com", "password": "wrong"})
    assert make_user("viewer").email == "viewer@example.com"

    client.post("/account/", {"email": "new@example.com", "password": PASSWORD})
    assert make_user("viewer").email == "new@example.com"


class TestReset:
    @pytest.fixture(autouse=True)
    def mail_server(self, settings):
        settings.EMAIL_HOST, settings.BACKFILLWATCH_URL = "127.0.0.1", "https://backfills.example.com"
        make_user("viewer")
        cache.clear()

    def test_one_link_is_sent_which_works_once_and_lifts_a_lockout(self, client, mailoutbox):
        for address in ("viewer@example.com", "viewer@example.com", "nobody@example.com"):
            assert client.post("/reset/", {"email": address})["Location"] == "/reset/sent/"
        for _ in range(5):
            sign_in("wrong")
        (mail,) = mailoutbox
        link = re.search(r"https://backfills\.example\.com(/\S+)", mail.body)[1]

        assert client.post(client.get(link)["Location"], NEW)["Location"] == "/login/"

        assert sign_in(NEW["new_password1"]) == 302
        assert "no longer works" in page(Client(), link)

    @pytest.mark.parametrize("lacking", [{"EMAIL_HOST": ""}, {"BACKFILLWATCH_URL": "", "ALLOWED_HOSTS": ["*"]}])
    def test_it_says_so_if_it_cannot_send_a_link_to_trust(self, client, settings, mailoutbox, lacking):
        for name, value in lacking.items():
            setattr(settings, name, value)
        assert "Ask an admin" in client.post("/reset/", {"email": "viewer@example.com"}).content.decode()
        assert mailoutbox == []


def test_a_token_is_shown_once_stored_hashed_and_revoked_by_its_owner(client_as):
    client = client_as("viewer")
    secret = re.search(r"bfw_[\w-]{43}", client.post("/account/tokens/new/", {"name": "cron"}).content.decode())[0]
    script, token = Client(headers={"Authorization": f"Bearer {secret}"}), ApiToken.objects.get()

    assert secret not in page(client, "/account/") + repr(list(ApiToken.objects.values()))
    assert client_as("operator").post(f"/account/tokens/{token.pk}/revoke/").status_code == 404
    assert script.get("/api/v1/me").json().items() >= {"username": "viewer", "role": "viewer"}.items()
    assert ApiToken.objects.get().last_used_at

    client.post(f"/account/tokens/{token.pk}/revoke/")
    assert script.get("/api/v1/me").status_code == 401


@pytest.mark.parametrize("url", ["/login/", "/admin/", "/api/v1/docs", "/nowhere/"])
def test_pages_allow_no_inline_or_foreign_code(admin_client, url):
    policy = admin_client.get(url)["Content-Security-Policy"]
    assert "default-src 'self'" in policy and "unsafe" not in policy and "http" not in policy
