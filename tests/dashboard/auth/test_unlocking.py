"""However a password is set, its user can sign in with it at once."""

import pytest
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client

from dashboard.roles import Role
from tests.support.people import make_user
from tests.support.product import PASSWORD

NEW = "another long one"
TWICE = {"password1": NEW, "password2": NEW}

pytestmark = pytest.mark.django_db


def sign_in(username, password):
    """302 if it worked, 200 if not, 429 if locked out."""
    return Client().post("/login/", {"username": username, "password": password}).status_code


def lock(username):
    assert [sign_in(username, "wrong") for _ in range(5)][-1] == 429


def test_by_an_admin_and_for_that_user_alone(client_as):
    user, _ = make_user("viewer"), make_user("operator")
    lock("viewer")
    lock("operator")

    client_as("admin").post(f"/admin/auth/user/{user.pk}/password/", TWICE)

    assert (sign_in("viewer", NEW), sign_in("operator", PASSWORD)) == (302, 429)


def test_on_the_command_line(monkeypatch):
    make_user("viewer")
    lock("viewer")
    monkeypatch.setattr("getpass.getpass", lambda prompt: NEW)

    call_command("changepassword", "viewer")

    assert sign_in("viewer", NEW) == 302


def test_in_a_browser_that_is_still_signed_in(client_as):
    client = client_as("viewer")
    lock("viewer")

    client.post("/account/password/", {"old_password": PASSWORD, "new_password1": NEW, "new_password2": NEW})

    assert sign_in("viewer", NEW) == 302


def test_for_a_new_user_who_tried_before_the_account_was_made(client_as):
    lock("ana")
    lock("root")

    client_as("admin").post("/admin/auth/user/add/", {"username": "ana", "role": Role.VIEWER.value, **TWICE})
    User.objects.create_superuser("root", password=NEW)

    assert (sign_in("ana", NEW), sign_in("root", NEW)) == (302, 302)


def test_another_change_to_the_user_leaves_the_lock(client_as):
    user = make_user("viewer")
    lock("viewer")

    fields = {"username": "viewer", "role": Role.OPERATOR.value, "is_active": "on"}
    assert client_as("admin").post(f"/admin/auth/user/{user.pk}/change/", fields).status_code == 302

    assert sign_in("viewer", PASSWORD) == 429
