"""The REST client against a scripted HTTP server on loopback."""

import json
import socket
import ssl
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from ipaddress import ip_address
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from backfills.errors import PlainError
from dashboard.demo.local_airflow import free_port
from scheduler.airflow.api import logins, rest
from scheduler.airflow.api.client import Client
from scheduler.airflow.api.rest import Api, ApiError

VERSION = (200, {"version": "3.3.2"})


class Script(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path, self.headers.get("Authorization")))
        status, body, *headers = self.server.answers.pop(0)
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = answer

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Script) as http:
        http.seen, http.answers, http.pauses, http.url = [], [], [], f"http://127.0.0.1:{http.server_port}"
        monkeypatch.setattr(rest, "sleep", http.pauses.append)
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        yield http
        http.shutdown()


def token(name):
    return 201, {"access_token": name}


def test_a_token_is_reused_and_renewed_under_a_path_prefix(server):
    server.answers = [token("one"), VERSION, (401, {"detail": "Token Expired"}), token("two"), VERSION]

    for _ in range(2):
        Api(f"{server.url}/team", username="admin", password="pw").call("GET", "/version")

    assert [(path, header) for _, path, header in server.seen] == [
        ("/team/auth/token", None),
        ("/team/api/v2/version", "Bearer one"),
        ("/team/api/v2/version", "Bearer one"),
        ("/team/auth/token", None),
        ("/team/api/v2/version", "Bearer two"),
    ]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(logins, "monotonic", lambda: clock.now)
    return clock


def test_a_refused_password_is_tried_ever_less_often_unless_a_person_tests_it(server, clock):
    server.answers = [(401, {"detail": "Invalid credentials"})] * 3
    api, tried_at = Api(server.url, username="admin", password="old"), []
    for clock.now in range(0, 100, 5):
        with pytest.raises(ApiError, match="Wrong user name or password"):
            api.call("GET", "/dags")
        tried_at += [clock.now] * (len(server.seen) > len(tried_at))
    assert tried_at == [0, 20, 60]

    server.answers = [VERSION, token("one"), (200, {"dags": []})]
    assert api.verify() == "3.3.2"


FORBIDDEN = (403, {"detail": "Forbidden"})


@pytest.mark.parametrize("answer", [FORBIDDEN, (404, {"detail": "Backfill not found"})])
def test_an_expired_token_inside_airflows_leads_to_one_new_login(server, clock, answer):
    """Keycloak's auth manager then allows nothing, and Airflow 3.3 hides a backfill that may not be read."""
    api = Api(server.url, username="admin", password="pw")
    server.answers = [token("one"), VERSION, answer, FORBIDDEN, token("two"), VERSION]
    api.call("GET", "/version")
    clock.now += 300

    assert api.call("POST", "/backfills/1/pause", exists=True) == VERSION[1]
    assert server.seen[-1] == ("POST", "/api/v2/backfills/1/pause", "Bearer two")


def test_a_right_that_is_really_missing_leads_to_no_login_and_is_named(server, clock):
    api = Api(server.url, username="admin", password="pw")
    server.answers = [token("one"), VERSION, FORBIDDEN, (200, {"dags": []})]
    api.call("GET", "/version")
    clock.now += 300

    with pytest.raises(ApiError, match="It needs “can read on Audit Logs”, as role Admin has"):
        api.call("GET", "/eventLogs")
    assert server.answers == []


def test_an_account_that_may_do_nothing_logs_in_only_once_its_token_has_aged(server, clock):
    api = Api(server.url, username="admin", password="pw")
    server.answers = [token("one"), *[FORBIDDEN] * 4, token("two"), FORBIDDEN]
    for clock.now in (0, 20, 40):
        with pytest.raises(ApiError, match="forbids"):
            api.call("GET", "/dags")
    assert server.answers == []


@pytest.mark.parametrize("answer", [(302, "", ("Location", "/login")), (200, "Sign in", ("Content-Type", "text/html"))])
def test_a_proxy_with_a_login_page_gets_the_token(server, answer):
    server.answers = [answer, VERSION, (200, {"dags": []})]
    assert Api(server.url, token="static").verify() == "3.3.2" and server.seen[1][2] == "Bearer static"


def test_health_is_asked_without_a_login_unless_a_proxy_wants_one(server):
    health = (200, {"scheduler": {"status": "healthy"}, "triggerer": {"status": "unhealthy"}})
    server.answers = [health, (302, "", ("Location", "/login")), token("one"), health, (503, "<html>")]
    client = Client(Api(server.url, username="admin", password="pw"))
    assert [client.healthy_components() for _ in range(3)] == [{"scheduler"}, {"scheduler"}, set()]


def test_a_long_read_is_not_sent_again_after_a_gateways_timeout(server):
    server.answers = [(504, "<html>")]
    with pytest.raises(ApiError, match="gateway in front of Airflow gave up"):
        Api(server.url, token="static").call("POST", "/backfills/dry_run", is_read=True, is_long=True)


def test_reads_back_off_and_writes_are_sent_once(server):
    server.answers = [(429, {}, ("Retry-After", "7")), (503, "<html>"), VERSION, (500, {})]
    api = Api(server.url, token="static")

    assert api.call("GET", "/version") == VERSION[1]
    assert server.pauses == [7, 1]
    with pytest.raises(ApiError) as raised:
        api.call("POST", "/backfills")
    assert len(server.seen) == 4 and not raised.value.had_no_effect


def test_the_guard_is_asked_before_each_write_and_no_read(server):
    reasons = ["", "It is watch-only."]
    server.answers = [(200, {})] * 3
    api = Api(server.url, token="static", write_refusal=lambda: reasons.pop(0))

    api.call("POST", "/backfills")
    api.call("POST", "/backfills/dry_run", is_read=True)
    api.call("GET", "/version")
    with pytest.raises(ApiError, match="watch-only") as raised:
        api.call("POST", "/backfills")

    assert len(server.seen) == 3 and raised.value.had_no_effect and raised.value.is_transient


@pytest.mark.parametrize(
    "answer", [(401, {"detail": "Not authenticated"}), (302, "", ("Location", "/login")), (200, "<html>Sign in")]
)
def test_being_turned_away_is_an_error_only_with_credentials(server, answer):
    server.answers = [answer, answer, (200, {"dags": []})]

    assert not Api(server.url).lets_us_in()
    with pytest.raises(ApiError):
        Api(server.url, token="static").lets_us_in()
    assert Api(server.url).lets_us_in()


def test_paging_goes_on_when_pages_are_cut_short(server):
    server.answers = [(200, {"rows": rows, "total_entries": 3}) for rows in ([1, 2], [3])]

    assert list(Api(server.url).pages("/rows", "rows")) == [1, 2, 3]
    assert server.seen[1][1].endswith("offset=2")


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        ((403, {"detail": "Forbidden"}), "forbids this API user to POST /api/v2/backfills"),
        ((403, {"detail": "Invalid JWT token"}), "did not accept the token"),
        ((404, {"detail": "Could not find dag x"}), "did not find it: Could not find dag x"),
        ((200, ""), "an empty answer"),
        ((200, "<html>Sign in</html>"), "not with JSON"),
        ((302, "", ("Location", "/login")), "redirects elsewhere"),
        ((200, "{", ("Content-Length", 100)), "cut short"),
        ((422, {"detail": [{"loc": ["body", "cap"], "msg": "too low"}]}), "too low"),
    ],
)
def test_each_failure_has_its_own_message(server, answer, told):
    server.answers = [answer]
    with pytest.raises(ApiError, match=told):
        Api(server.url, token="static").call("POST", "/backfills")


@pytest.mark.parametrize("body", ["<html>No route</html>", {"message": "no Route matched"}, {"error": "Not Found"}])
def test_a_proxys_404_is_not_taken_for_airflows(server, body):
    server.answers = [(404, body)]
    with pytest.raises(ApiError) as raised:
        Api(server.url).call("GET", "/dags/orders/dagRuns/one")
    assert raised.value.status != 404


@pytest.mark.parametrize("opening", [b"X-Slow: ", b"Content-Length: 99999\r\n\r\n", b"\r\n"])
@pytest.mark.parametrize("read", [lambda api: api.call("POST", "/backfills"), lambda api: api.lines("/log")])
def test_a_reply_that_trickles_for_ever_is_given_up_on(monkeypatch, opening, read):
    def trickle():
        with suppress(OSError), listener.accept()[0] as client:
            client.recv(65_536)
            client.sendall(b"HTTP/1.1 200 OK\r\n" + opening)
            for _ in range(3000):
                client.sendall(b"1")
                time.sleep(0.01)
            outlasted.append(True)

    monkeypatch.setattr(rest, "TIMEOUT_SECONDS", 0.15)
    outlasted = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, daemon=True).start()
        with Api(f"http://127.0.0.1:{listener.getsockname()[1]}") as api, pytest.raises(ApiError) as raised:
            read(api)

    assert raised.value.is_transient and not outlasted


def test_reading_a_log_keeps_to_the_budget(server, monkeypatch):
    monkeypatch.setattr(rest, "monotonic", lambda: 100.0)
    server.answers = [VERSION, (200, "one\ntwo"), VERSION]
    api = Api(server.url, budget=4)

    api.call("GET", "/version")
    assert api.lines("/log") == ["one", "two"]
    api.call("GET", "/version")

    assert server.pauses == [0, 0.25, 0.25]


def test_a_request_that_never_left_had_no_effect():
    with pytest.raises(ApiError, match="Cannot reach") as raised:
        Api(f"http://127.0.0.1:{free_port()}").call("POST", "/backfills")
    assert raised.value.had_no_effect


def test_a_wrong_password(server):
    server.answers = [VERSION, (401, {"detail": "Invalid credentials"})]
    with pytest.raises(ApiError, match="Wrong user name or password"):
        Api(server.url, username="admin", password="wrong").verify()


@pytest.mark.parametrize("tail", ["", "/", "/api/v2", "/api/v2/", "/dags/orders/runs?state=failed"])
def test_any_pasted_page_gives_the_base_address(tail):
    assert rest.base_url(f" https://example.com/team{tail} ") == "https://example.com/team"


def test_a_custom_ca(tmp_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
    pem = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (tmp_path / "server.pem").write_text(pem + private.decode())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem")

    with HTTPServer(("127.0.0.1", 0), Script) as https:
        https.seen, https.answers, url = [], [VERSION], f"https://127.0.0.1:{https.server_port}"
        https.socket = context.wrap_socket(https.socket, server_side=True)
        threading.Thread(target=https.serve_forever, args=[0.01]).start()
        try:
            with pytest.raises(ApiError, match="add that CA"):
                Api(url).verify()
            assert Api(url, ca=pem).verify() == "3.3.2"
        finally:
            https.shutdown()
    with pytest.raises(PlainError, match="private key"):
        Api(url, ca=pem + private.decode())
