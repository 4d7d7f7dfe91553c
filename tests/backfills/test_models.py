import pytest
from django.core.management import call_command
from django.db import connection

from backfills.errors import PlainError
from backfills.models import Credentials, Deployment


def test_no_migration_is_missing(db):
    call_command("makemigrations", "--check", "--dry-run")


def test_credentials_are_encrypted_at_rest(db):
    secrets = Credentials("postgresql://u:hunter2@db/airflow", "hunter3", "hunter4")
    Deployment.objects.create(name="production", credentials=secrets)

    with connection.cursor() as cursor:
        cursor.execute("SELECT * FROM backfills_deployment")
        assert "hunter" not in repr(cursor.fetchall())
    assert Deployment.objects.get().credentials == secrets
    assert "hunter" not in repr(secrets)


def test_a_changed_secret_key_is_named_as_the_cause(settings):
    deployment = Deployment(credentials=Credentials("sqlite:////airflow.db"))
    settings.SECRET_KEY = "another"

    with pytest.raises(PlainError, match="secret key has changed"):
        assert deployment.credentials
