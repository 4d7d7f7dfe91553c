"""Bad settings, and what the logs hold."""

import json
import logging
import re
import runpy
import subprocess
import sys

import pytest

from backfills.errors import PlainError
from dashboard.config import environment, logs
from tests.support.installing import ROOT

NUMBERS = ["HISTORY_DAYS", "RETENTION_DAYS", "AUDIT_DAYS", "STATEMENT_TIMEOUT", "API_BUDGET", "PROXIES"]
NUMBERS += ["HSTS_SECONDS", "ALERT_GRACE", "ALERT_REMINDER", "TASK_RUNS"]
BAD = {
    **{f"BACKFILLWATCH_{name}": ["soon", "-1", "1.5", "9" * 5000] for name in NUMBERS},
    "BACKFILLWATCH_HOME": [__file__],
    "BACKFILLWATCH_URL": ["example.com", "https://example.com/a", "https://example.com?a", "https://u:hunter2@a.com"],
    "BACKFILLWATCH_ALLOWED_HOSTS": ["https://example.com", "example.com:8000", "*.example.com"],
    "BACKFILLWATCH_SECRET_KEY": ["hunter2,hunter3"],
    "BACKFILLWATCH_TOKEN_COMMAND_PRODUCTION": ["print-token 'hunter2"],
    "BACKFILLWATCH_HEARTBEAT_URL": ["example.com/hunter2"],
    "BACKFILLWATCH_LOG_FORMAT": ["xml"],
    "BACKFILLWATCH_LOG_LEVEL": ["loud"],
    "DATABASE_URL": [
        "mysql://u:hunter2@db/name",
        "postgresql://u:hunter2@db",
        "postgresql://u:hunter2@db:port/name",
        "postgresql://u:12/hunter2@db/name",
        "postgresql://u:hunter2@db/name?ssl=true",
    ],
    "REDIS_URL": ["redis:6379", "redis://", "redis://:hunter2@host:port", "redis://:hunter2@host/zero"],
    "EMAIL_URL": ["http://u:hunter2@host", "smtp://u:hunter2@host?tls=true"],
    "EMAIL_FROM": ["nobody"],
    "BACKFILLWATCH_OIDC_ISSUER": ["login.example.com", "http://u:hunter2@login.example.com"],
    "BACKFILLWATCH_LOCAL_SIGN_IN": ["maybe", "off"],
}
ANY_TEXT_WILL_DO = {"BACKFILLWATCH_ADMIN_PASSWORD", "BACKFILLWATCH_OLD_SECRET_KEYS", "BACKFILLWATCH_TRACEBACK"}
ANY_TEXT_WILL_DO |= {f"BACKFILLWATCH_OIDC_{name}" for name in ("CLIENT_ID", "SCOPES", "GROUPS_CLAIM", "VIEWER_GROUPS")}


def read_settings():
    runpy.run_path(str(ROOT / "dashboard/config/mail_settings.py"))
    return runpy.run_path(str(ROOT / "dashboard/settings.py"))


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_is_refused_by_name_and_repeats_no_secret(monkeypatch, name):
    if name.endswith("ISSUER"):
        monkeypatch.setenv("BACKFILLWATCH_OIDC_CLIENT_ID", "backfillwatch")
    for value in BAD[name]:
        monkeypatch.setenv(name, value)
        with pytest.raises(PlainError, match=name) as refusal:
            read_settings()
        assert "hunter2" not in str(refusal.value)


def test_every_documented_setting_is_checked():
    table = (ROOT / "docs/settings.md").read_text().replace("<NAME>", "PRODUCTION")
    assert set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == set(BAD) | ANY_TEXT_WILL_DO


def test_good_addresses_keep_their_options(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgresql://u:a%2Fb@db/name?sslmode=require&connect_timeout=3")
    monkeypatch.setenv("REDIS_URL", "rediss://host/1")
    database = environment.postgresql()
    assert database["PASSWORD"] == "a/b"
    assert database["OPTIONS"].items() >= {"sslmode": "require", "connect_timeout": 3}.items()
    assert environment.redis_url() == "rediss://host/1?ssl_cert_reqs=required"


@pytest.mark.parametrize(
    "words",
    [
        "dashboard up --port=0",
        "gunicorn --bind=127.0.0.1:0 --no-control-socket dashboard.wsgi",
        "celery --app=dashboard.worker worker",
        "celery --app=dashboard.beat beat",
    ],
)
def test_a_bad_setting_stops_every_kind_of_process(product, words):
    env = product.env | {"BACKFILLWATCH_PROXIES": "many"}
    command = [sys.executable, "-m", *words.split()]
    done = subprocess.run(command, env=env, cwd=product.folder, capture_output=True, text=True, timeout=60)

    assert done.returncode != 0 and "Traceback" not in done.stderr
    assert "backfillwatch: BACKFILLWATCH_PROXIES must be a whole number from 0 to 10, not 'many'.\n" in done.stderr


@pytest.mark.parametrize("formatter", [logs.JsonFormatter, logs.TextFormatter])
def test_logs_hold_no_secret(monkeypatch, formatter):
    monkeypatch.setenv("BACKFILLWATCH_SECRET_KEY", "hunter2-the-key")
    error = OSError("postgresql://reader:hunter2@x@db/airflow and redis://:hunter2@cache, with hunter2-the-key")
    paths = ("/reset/MQ/hunter2/", "/alerts/unsubscribe/hunter2/")
    record = logging.LogRecord("loop", logging.ERROR, "", 0, "Failed:\n%s %s", paths, (OSError, error, None))

    line = formatter().format(record)

    assert "hunter2" not in line and "postgresql://reader:***@db/airflow" in line
    if formatter is logs.JsonFormatter:
        assert "\n" not in line
        assert json.loads(line)["message"] == "Failed:\n/reset/MQ/***/ /alerts/unsubscribe/***/"
