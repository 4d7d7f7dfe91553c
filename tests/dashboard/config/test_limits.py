"""The size limits of docs/operations.md: on a page, in the API and on the command line."""

import json
from datetime import UTC, date, timedelta

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from backfills.errors import PlainError
from backfills.models import Deployment, Plan
from backfills.planning import date_list
from dashboard.cli import main

RANGE = {"from_date": "2025-01-01", "to_date": "2025-01-02"}
CREATE = ["create", "production", "orders", "--ordered", "--dry-run"]


@pytest.fixture(autouse=True)
def deployment(db):
    return Deployment.objects.create(name="production", api_url="http://127.0.0.1:1")


def days(number):
    return [str(date(1950, 1, 1) + timedelta(days=n)) for n in range(number)]


def conf_of(length):
    return {"a": "é" * (length - len('{"a":""}'))}


def plan(api, expect, **fields):
    return api.post("/plans", {"deployment": "production", "dag_id": "orders", "mode": "ordered", **fields}, expect)


def form(client, **fields):
    return client.post("/backfills/new/", {"deployment": "production", "dag": "orders", "mode": "ordered", **fields})


def test_a_large_body_is_refused_unread(api, admin_client, django_assert_num_queries):
    with django_assert_num_queries(0):
        error = api.post("/plans", " " * 2_000_001, expect=413)
        pages = [form(admin_client, dates=big) for big in ("x" * 2_000_000, SimpleUploadedFile("a", b"x" * 2_000_000))]

    message = "The request is 2,000,001 bytes long; the limit is 2,000,000."
    assert error == {"code": "too_large", "message": message, "details": []}
    assert all(page.status_code == 413 and "the limit is 2,000,000" in page.text for page in pages)
    assert api.post("/plans", "{}".ljust(2_000_000), expect=422)["code"] == "invalid"


def test_a_large_file_is_refused(tmp_path, capsys):
    (tmp_path / "dates").write_text("\n" * 2_000_001)
    assert main([*CREATE, "--dates-file", str(tmp_path / "dates")]) == 2
    assert "larger than 2,000,000 bytes" in capsys.readouterr().err


def test_conf(api, admin_client, capsys):
    message = "Conf is 100,001 characters long; the limit is 100,000."
    text = json.dumps(conf_of(100_001), ensure_ascii=False, separators=(",", ":"))

    assert plan(api, 422, conf=conf_of(100_001), **RANGE)["message"] == message
    assert message in form(admin_client, conf=text, **RANGE).text
    assert main([*CREATE, "--from=2025-01-01", "--to=2025-01-02", "--conf", text]) == 2
    assert message in capsys.readouterr().err
    assert not Plan.objects.exists()
    assert plan(api, 202, conf=conf_of(100_000), **RANGE)["state"] == "building"


def test_a_list_of_dates(api, admin_client, tmp_path, capsys, monkeypatch):
    assert "at most 20000 items" in plan(api, 422, dates=days(20_001))["message"]
    assert len(date_list.parse_list(";".join(days(20_000)), UTC)) == 20_000

    monkeypatch.setattr(date_list, "MOST_DATES", 10)
    (tmp_path / "dates").write_text("\n".join(days(11)))
    assert "more than 10 dates" in form(admin_client, dates="\n".join(days(11))).text
    assert main([*CREATE, "--dates-file", str(tmp_path / "dates")]) == 2
    assert "more than 10 dates" in capsys.readouterr().err
    assert not Plan.objects.exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (",".join(days(5000)), "more than 10 dates"),
        ("\n".join(["2025-01-01"] * 5000 + days(5000)), "more than 10 dates"),
        ("words\n" * 5000, "Line 1001: 'words' is not a date"),
        ("a,b\n2025-01-01," + "x" * 140_000, "longer than 131,072"),
    ],
    ids=["one line", "repeats", "no date", "long cell"],
)
def test_a_list_is_read_no_further_than_it_must_be(monkeypatch, text, cause):
    parsed, parse = [], date_list.parse_span
    monkeypatch.setattr(date_list, "MOST_DATES", 10)
    monkeypatch.setattr(date_list, "parse_span", lambda *given: parsed.append(given) or parse(*given))

    with pytest.raises(PlainError, match=cause):
        date_list.parse_list(text, UTC)
    assert len(parsed) < 1100


@pytest.mark.parametrize("path", ["/deployments", "/backfills", "/findings", "/actions"])
def test_page_size(api, path):
    assert "items" in api.get(path, limit=1000)
    assert api.get(path, expect=422, limit=1001)["message"] == "limit: Input should be less than or equal to 1000"
