"""Backup, restore, upgrade, a new secret key and the move to PostgreSQL, as docs/deployment.md tells them."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import psycopg
import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder

from backfills.alerts import recipients
from backfills.errors import PlainError
from backfills.models import Credentials, Deployment, Webhook
from dashboard.cli import main
from dashboard.cli.startup import ensure_admin, sole_use_of_home
from dashboard.config import environment
from dashboard.runtime import serving
from tests.support.airflow_database import AirflowDatabase
from tests.support.product import Product
from tests.support.servers import program

# Airflow's database is mirrored, and each kind of column gets an awkward value.
FILL = r"""
from datetime import timedelta
from uuid import uuid4
from django.contrib.auth.models import Group, User
from django.test import Client
from backfills.models import *
from dashboard.models import ApiToken
from scheduler.connecting import Connection, connect
from scheduler.loops import mirror
mirror.sync(connect(Connection("production", %r)))
Deployment.objects.update(clock_offset=timedelta(days=-1, microseconds=7), lease_token=uuid4())
Webhook.objects.create(name="chat", url="http://127.0.0.1:1/hook")
Mail.objects.create(subject="tab\t \\N é 🙂", content={"a": [None, 1.5, "\n"]}, state="sent")
ada = User.objects.create(username="ada")
ada.groups.add(Group.objects.get(name="operator"))
Client().force_login(ada)
print(ApiToken.issue(ada, "script")[1])
"""
# Every row of every table. Sealed text differs each time it is sealed, so it is opened.
DUMP = """
import json
from django.apps import apps
from backfills.sealing import unseal
def shown(row):
    return {name: unseal(value) if name.startswith("sealed_") else value for name, value in row.items()}
models = apps.get_models(include_auto_created=True)
tables = {each._meta.label: [shown(row) for row in each.objects.order_by("pk").values()] for each in models}
print(json.dumps(tables, default=str))
"""
USE = """
from django.test import Client
from django.contrib.auth.models import User
print(Client(headers={"Host": "localhost", "Authorization": "Bearer %s"}).get("/api/v1/me").json()["role"])
print(User.objects.create(username="grace").pk)
"""


def shell(product, code, **env):
    return product.succeed("manage", "shell", "-v0", "-c", code, **env)


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """An embedded installation in use. No test changes it."""
    product = Product(tmp_path_factory.mktemp("filled"))
    airflow = AirflowDatabase(f"sqlite:///{product.folder}/airflow.db").load("af332_2_open")
    start = "from dashboard import schema; schema.bring_up_to_date()"
    product.token, dump = shell(product, start + FILL % airflow.url + DUMP).splitlines()
    product.rows = json.loads(dump)
    assert len(product.rows["backfills.Finding"]) == 14
    return product


@pytest.mark.servers
def test_a_backup_of_a_database_in_use_is_a_data_folder(filled, product, monkeypatch, capsys):
    monkeypatch.setenv("BACKFILLWATCH_HOME", str(filled.home))
    with closing(sqlite3.connect(environment.existing_database())) as writer:
        writer.execute("DELETE FROM backfills_finding")  # Under way, and never committed.
        assert main(["backup", str(product.home)]) == 0

    assert json.loads(shell(product, DUMP)) == filled.rows
    assert product.home.stat().st_mode & 0o077 == 0
    assert main(["backup", str(product.home)]) == 2
    assert "exists. Name a new folder" in capsys.readouterr().err


@pytest.mark.servers
def test_the_move_to_postgresql_and_its_backup_keep_every_row(filled, product, postgres):
    shutil.copytree(filled.home, product.home)
    url = postgres.new_database()
    product.env |= {"DATABASE_URL": url, "BACKFILLWATCH_SECRET_KEY": "a key that the data folder never had"}

    with closing(sqlite3.connect(product.home / environment.DATABASE_FILE, isolation_level=None)) as source:
        source.execute("UPDATE backfills_webhook SET name = ?", ["x" * 101])
        assert 'refused a row of "backfills_webhook": value too long' in product.run("move").stderr
        with psycopg.connect(url) as target:
            assert target.execute("SELECT count(*) FROM backfills_deployment").fetchone() == (0,)
        source.execute("UPDATE backfills_webhook SET name = 'chat'")
    assert "14 backfills_finding\n" in product.succeed("move")
    assert "is not empty" in product.run("move").stderr

    restored = postgres.new_database()
    dump = subprocess.check_output([program("pg_dump"), "--format=custom", url])
    subprocess.run([program("pg_restore"), "--single-transaction", f"--dbname={restored}"], input=dump, check=True)
    rows, role, next_id = shell(product, DUMP + USE % filled.token, DATABASE_URL=restored).splitlines()
    assert json.loads(rows) == filled.rows
    assert (role, next_id) == ("operator", "2")


def test_backup_and_move_refuse_what_they_cannot_do(tmp_path, monkeypatch, capsys):
    def refusal(*words):
        assert main(words) == 2
        return capsys.readouterr().err

    monkeypatch.setenv("BACKFILLWATCH_HOME", str(tmp_path))
    assert "no database in" in refusal("backup", str(tmp_path / "copy"))
    assert "Set DATABASE_URL" in refusal("move")
    (tmp_path / environment.DATABASE_FILE).write_text("not a database, though it has the name of one")
    assert "not a database" in refusal("backup", str(tmp_path / "copy"))
    assert [each.name for each in tmp_path.iterdir()] == [environment.DATABASE_FILE]

    monkeypatch.setenv("DATABASE_URL", "postgresql://127.0.0.1:1/name")
    assert "pg_dump" in refusal("backup", str(tmp_path / "copy"))
    with sole_use_of_home():
        assert "already running" in refusal("move")


@pytest.mark.servers
def test_an_older_database_is_upgraded_with_its_data(filled, product):
    shutil.copytree(filled.home, product.home)
    product.succeed("manage", "migrate", "axes", "0009")
    worker = [sys.executable, "-m", "celery", "--app=dashboard.worker", "worker"]
    refused = subprocess.run(worker, env=product.env, capture_output=True, text=True, timeout=60)
    assert refused.stderr.endswith("not up to date. Run `backfillwatch prepare` first.\n")

    after = json.loads(shell(product, "from dashboard.cli import main; main(['prepare'])" + DUMP).splitlines()[-1])

    assert [user["username"] for user in after.pop("auth.User")] == ["ada", "admin"]
    assert after == {label: rows for label, rows in filled.rows.items() if label != "auth.User"}


def test_a_database_from_a_newer_release_is_refused(db, capsys):
    MigrationRecorder(connection).record_applied("backfills", "9999_future")

    assert main(["prepare"]) == 2
    with pytest.raises(SystemExit):
        serving.start(exit_status=2)

    assert capsys.readouterr().err.count("newer release than 0.2.0: it has migration backfills.9999_future.") == 2


def test_an_admin_who_was_replaced_is_not_made_again(db):
    ensure_admin()
    User.objects.update(username="ada")
    assert "password of ada" in ensure_admin()
    assert User.objects.count() == 1


def test_a_new_secret_key_loses_nothing_while_the_old_one_is_listed(admin_client, settings, monkeypatch, capsys):
    secrets = Credentials("postgresql://u:hunter2@db/airflow")
    Deployment.objects.create(name="production", credentials=secrets)
    Webhook.objects.create(name="chat", url="https://chat.example.com/hunter2")
    link = recipients.unsubscribe_token("ada@example.com")
    old, settings.SECRET_KEY = settings.SECRET_KEY, "a new key"

    assert main(["reseal"]) == 2
    assert "No key opens the secrets of deployment production, webhook chat." in capsys.readouterr().err

    monkeypatch.setenv("BACKFILLWATCH_OLD_SECRET_KEYS", f"an older key, {old}")
    settings.SECRET_KEY_FALLBACKS = environment.old_secret_keys()
    assert admin_client.get("/account/").status_code == 200
    assert "ada@example.com" in admin_client.get(f"/alerts/unsubscribe/{link}/").text
    assert main(["reseal"]) == 0
    assert capsys.readouterr().out == "Sealed 2 secrets with the current key.\n"

    settings.SECRET_KEY_FALLBACKS = []
    assert Deployment.objects.get().credentials == secrets
    assert Webhook.objects.get().url == "https://chat.example.com/hunter2"
    assert admin_client.get("/account/").status_code == 200
    settings.SECRET_KEY = old
    with pytest.raises(PlainError, match="secret key has changed"):
        assert Webhook.objects.get().url
