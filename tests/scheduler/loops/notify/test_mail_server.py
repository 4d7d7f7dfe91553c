"""STARTTLS, smtps and logging in, from EMAIL_URL to a real server whose certificate a private CA signed."""

import runpy
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import certifi
import pytest
from django.conf import settings
from django.core.cache import cache
from django.utils import timezone

from backfills.alerts import outbox
from backfills.alerts.recipients import Recipient
from backfills.models import Mail
from dashboard.config import mail_settings
from tests.support.alerting import post_office
from tests.support.people import make_user
from tests.support.smtp import PrivateCa, only_login

SCHEMES = ["smtp+tls", "smtps"]
TEST = ["Test from backfillwatch"]
# aiosmtpd does not count smtps as TLS, and warns of its own deprecated attribute.
pytestmark = pytest.mark.filterwarnings("ignore:Requiring AUTH while not requiring TLS", "ignore:Session.login_data")


@pytest.fixture
def ca(tmp_path, monkeypatch):
    """Trusted as the manual says: in one file with the public CAs."""
    made, bundle = PrivateCa(tmp_path), tmp_path / "bundle.pem"
    bundle.write_bytes(Path(certifi.where()).read_bytes() + made.file.read_bytes())
    monkeypatch.setenv("SSL_CERT_FILE", str(bundle))
    return made


@pytest.fixture
def configure(monkeypatch):
    """Reads an EMAIL_URL into the settings, which last as long as the post office."""

    def from_url(post, scheme, user=b"ada", password=b"secret"):
        login = f"{quote(user, safe='')}:{quote(password, safe='')}"
        monkeypatch.setenv("EMAIL_URL", f"{scheme}://{login}@127.0.0.1:{post.server.port}")
        for name, value in runpy.run_path(mail_settings.__file__).items():
            if name.startswith("EMAIL_"):
                setattr(settings, name, value)

    return from_url


@pytest.fixture
def serve(db, ca, configure):
    """Starts a server that demands TLS and that login, and queues a test for it."""

    def start(scheme, user=b"ada", password=b"secret", certified="127.0.0.1", **options):
        context = ca.server_context(certified)
        starttls = {"tls_context": context, "require_starttls": True}
        options |= {"ssl_context": context, "auth_require_tls": False} if scheme == "smtps" else starttls
        post = stack.enter_context(post_office(auth_required=True, authenticator=only_login(user, password), **options))
        configure(post, scheme, user, password)
        outbox.queue_test(Recipient("ada@example.com"), user="ada", now=timezone.now(), needs_subscription=False)
        return post

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("lacking", ["PLAIN", "LOGIN"])
@pytest.mark.parametrize(
    ("user", "password"),
    [(b"a@b", b"p/w:%"), (b"ada", "pässwörd€🔑".encode()), ("zoë".encode(), b"secret"), (b"ada", b"latin-\xe9")],
)
def test_mail_goes_out_with_any_login(serve, scheme, lacking, user, password):
    assert serve(scheme, user, password, auth_exclude_mechanism=[lacking]).subjects() == TEST


@pytest.mark.parametrize("wrong", [b"hunter2", "hünter2".encode()])
def test_mail_waits_for_a_wrong_password_to_be_put_right(serve, configure, wrong):
    post = serve("smtp+tls")
    configure(post, "smtp+tls", password=wrong)
    assert post.run() == []
    assert (
        Mail.objects.pending().get().error == "The mail server answered 535: 5.7.8 Authentication credentials invalid"
    )
    configure(post, "smtp+tls")
    assert post.subjects() == TEST


def test_a_server_that_cannot_take_a_non_ascii_login_is_named_as_the_cause(serve):
    assert serve("smtp+tls", password="é".encode(), auth_exclude_mechanism=["PLAIN", "LOGIN"]).run() == []
    assert "neither AUTH PLAIN nor LOGIN" in Mail.objects.pending().get().error


@pytest.mark.parametrize("scheme", SCHEMES)
def test_mail_waits_until_a_private_ca_is_trusted(serve, ca, monkeypatch, scheme):
    post = serve(scheme)
    monkeypatch.delenv("SSL_CERT_FILE")
    assert post.run() == []
    error = Mail.objects.pending().get().error
    assert "not trusted: unable to get local issuer certificate" in error and "SSL_CERT_FILE" in error
    monkeypatch.setenv("SSL_CERT_FILE", str(ca.file))
    assert post.subjects() == TEST


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_certificate_for_another_host_is_refused(serve, scheme):
    assert serve(scheme, certified="127.0.0.2").run() == []
    assert "mismatch" in Mail.objects.pending().get().error


def test_no_password_goes_to_a_server_without_starttls(db, configure):
    logins = []
    with post_office(auth_require_tls=False, authenticator=lambda *given: logins.append(given)) as post:
        configure(post, "smtp+tls", password="é".encode())
        outbox.queue_test(Recipient("ada@example.com"), user="ada", now=timezone.now(), needs_subscription=False)
        assert post.run() == logins == []
    assert "STARTTLS" in Mail.objects.pending().get().error


def test_a_password_reset_logs_in_the_same_way(serve, client):
    cache.clear()
    post = serve("smtps", password="pässwörd".encode())
    client.post("/reset/", {"email": make_user("viewer").email})
    assert [message["To"] for message in post.server.take()] == ["viewer@example.com"]
