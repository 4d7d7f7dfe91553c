"""A password reset that cannot be mailed: what the stranger, the users and the admins see."""

import pytest
from django.contrib.auth.tokens import default_token_generator
from django.test import Client
from django.utils import timezone

from backfills.alerts import outbox, recipients
from backfills.models import Mail
from tests.support.pages import page, words
from tests.support.people import make_user
from tests.support.smtp import body


@pytest.fixture(autouse=True)
def user(db):
    return make_user("operator")


def ask(address="operator@example.com"):
    answer = Client().post("/reset/", {"email": address}, follow=True)
    return answer.status_code, answer.redirect_chain, words(answer.text)


def test_a_server_that_is_down_is_admitted_alike_for_every_address(post, admin_client):
    post.server.stop()

    assert ask() == ask() == ask("nobody@example.com")
    assert "No link was sent: the mail server cannot be used." in ask()[2]
    assert "1 mail could not be delivered. The latest, to operator@example.com: Cannot use the mail server" in words(
        page(admin_client, "/alerts/")
    )

    post.server.start()
    ask()
    (message,) = post.run()
    assert "/reset/" in body(message) and "could not be delivered" not in page(admin_client, "/alerts/")


def test_a_refused_address_is_shown_to_admins_alone(post, admin_client, client_as):
    post.server.refusals = {"operator@example.com": "550 No such user"}

    assert ask() == ask("nobody@example.com") and "on its way" not in ask()[2]

    url, viewer = f"/alerts/mail/{Mail.objects.get().pk}/", client_as("viewer")
    assert "Password reset for operator" in page(admin_client, url) and "550: No such" in page(admin_client, url)
    assert viewer.get(url).status_code == 404
    assert "operator" not in page(viewer, "/alerts/") + page(viewer, "/alerts/mail/")
    post.server.refusals = {}
    ask()
    assert len(post.server.take()) == 1


def test_the_link_is_neither_stored_nor_logged_even_if_the_server_quotes_it(post, user, caplog, time_machine):
    time_machine.move_to(timezone.now(), tick=False)
    token = default_token_generator.make_token(user)
    post.server.refusal_of_content = f"554 Blocked link /reset/MQ/{token}/"
    ask()
    ours = [record.getMessage() for record in caplog.records if record.name.startswith("dashboard")]
    assert token not in f"{Mail.objects.values().get()} {ours}"
    assert "Blocked link /reset/MQ/***/" in Mail.objects.get().error and len(ours) == 1


def test_the_record_of_a_failure_cannot_be_sent(post, admin_client):
    post.server.refusals = {"operator@example.com": "550 No such user"}
    ask()
    post.server.refusals = {}
    chosen = {"action": "resend", "_selected_action": Mail.objects.get().pk}
    assert "must ask for a new one" in admin_client.post("/admin/backfills/mail/", chosen, follow=True).text
    outbox.resend(Mail.objects.all(), timezone.now())
    assert post.run() == []


def test_an_address_that_left_the_alerts_can_still_reset(post, user):
    recipients.unsubscribe(user.email)
    ask()
    assert len(post.server.take()) == 1


def test_one_client_cannot_keep_the_mail_server_busy(post):
    for _ in range(10):
        assert "Check your mail" in ask("nobody@example.com")[2]
    assert ask() == ask("nobody@example.com") and "too many requests" in ask()[2]
    assert post.server.take() == []
