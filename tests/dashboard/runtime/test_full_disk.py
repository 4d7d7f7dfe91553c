"""A full disk is named as the cause."""

import shutil
from types import SimpleNamespace

import psycopg
import pytest
from django.db import OperationalError, connection
from django.test import Client
from django.utils import timezone

from backfills.models import Deployment
from dashboard.runtime import disk, liveness
from dashboard.views import dags
from tests.support.pages import page, words


@pytest.fixture(autouse=True)
def ticking(db):
    liveness.note("tick", timezone.now())


def full_postgresql():
    error = OperationalError()
    error.__cause__ = psycopg.errors.DiskFull()
    return error


def test_that_of_the_data_folder(admin_client, monkeypatch):
    assert admin_client.get("/readyz").status_code == 200
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=4096))

    answer = admin_client.get("/readyz")

    assert answer.status_code == 503 and "data folder is full" in answer.json()["problem"]
    assert "data folder is full" in words(page(admin_client, "/dags/"))


def test_a_worker_reports_that_of_the_database(admin_client):
    liveness.after_task(SimpleNamespace(name="mirror"), "FAILURE", [1], retval=full_postgresql())
    assert admin_client.get("/readyz").json()["problem"] == disk.DATABASE_IS_FULL


@pytest.mark.skipif(connection.vendor != "sqlite", reason="Only SQLite can be made full from inside.")
def test_a_write_that_finds_no_room(admin_user, monkeypatch):
    def overflow(*given):
        with connection.cursor() as cursor:
            (most,) = cursor.execute("PRAGMA max_page_count").fetchone()
            cursor.execute("PRAGMA max_page_count = 1")
        try:
            Deployment.objects.create(name="large", api_ca="x" * 50_000_000)
        finally:
            connection.connection.execute(f"PRAGMA max_page_count = {most}")

    monkeypatch.setattr(dags, "live_page", overflow)
    client = Client(raise_request_exception=False)
    client.force_login(admin_user)

    answer = client.get("/dags/")

    assert answer.status_code == 507 and "own database is full" in answer.text


def test_another_error_is_not_blamed_on_it():
    assert disk.problem(OperationalError("locked")) == disk.problem(FileNotFoundError(2, "")) == ""
