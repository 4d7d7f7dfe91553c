from itertools import pairwise

import pytest
from django.apps import apps
from django.contrib import admin
from django.contrib.auth.models import User
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

from backfills.models import Chain, Credentials, Deployment
from dashboard.admin import ReadOnlyAdmin
from dashboard.models import ApiToken
from dashboard.roles import Role, role_of
from tests.support.pages import page, words
from tests.support.people import make_user

USERS = "/admin/auth/user/"


@pytest.fixture
def client(client_as):
    """In the admin group, and neither staff nor a superuser."""
    return client_as("admin")


def assert_read_only(client, *names):
    for name in names:
        row = f"/admin/backfills/{name}/{apps.get_model('backfills', name).objects.first().pk}"
        page(client, f"{row}/change/")
        assert client.post(f"{row}/change/").status_code == 403
        assert client.post(f"{row}/delete/", {"post": "yes"}).status_code == 403


def queries_with_rows(client, monkeypatch, model, rows):
    monkeypatch.setattr(admin.site.get_model_admin(model), "list_per_page", rows)
    with CaptureQueriesContext(connection) as queries:
        page(client, reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_changelist"))
    return len(queries)


def test_the_mirror_is_read_only(client, restore):
    restore("af332_2_open")
    assert_read_only(client, "deployment", "dag", "backfill", "backfillrun", "dagrun", "tasktry", "logevent", "finding")


def test_plans_and_actions_are_read_only_and_searchable(client, fake):
    fake.launch()
    assert_read_only(client, "plan", "action")
    for name in ("plan", "action"):
        assert "1 result" in words(page(client, f"/admin/backfills/{name}/", q="ORDERS"))
        assert "0 results" in words(page(client, f"/admin/backfills/{name}/", q="invoices"))


def test_no_list_asks_more_for_more_rows(client, watch, monkeypatch):
    production = watch("af332_2_open").deployment
    Deployment.objects.create(name="staging")
    for role, dag in zip(("viewer", "operator", "none"), production.dags.all(), strict=False):
        ApiToken.issue(make_user(role), "script")
        production.actions.create(dag=dag, kind="launch")
        dag.never_rerun.create(task_id="notify", reason="It mails the customers")
        production.plans.create(typed={}, created_at=production.mirrored_at)
    for backfill in production.backfills.all():
        Chain.objects.create(deployment=production, root=backfill)
    for upstream, downstream in pairwise(production.dags.all()):
        production.links.create(upstream=upstream, downstream=downstream)
    # The lists of alerts have a test of their own, and those of sign-ins are django-axes's.
    for model in (
        model for model, shown in admin.site._registry.items() if model is User or isinstance(shown, ReadOnlyAdmin)
    ):
        assert model.objects.count() > 1, model
        one, many = (queries_with_rows(client, monkeypatch, model, rows) for rows in (1, 40))
        assert many == one, model


def test_a_filter_narrows_the_list(client, restore):
    restore("af332_2_open")
    assert "2 backfills" in words(page(client, "/admin/backfills/backfill/", status="stranded"))


def test_a_connection_is_tested_part_by_part_and_shows_no_secret(client, fake):
    def result():
        chosen = {"action": "test_connection", "_selected_action": fake.deployment.pk}
        return words(client.post("/admin/backfills/deployment/", chosen, follow=True).content.decode())

    assert "The database of production answers: Airflow 3" in (text := result())
    assert "The API of production answers: Airflow 3" in text

    fake.database.sql("DROP TABLE log")
    fake.deployment.credentials = Credentials(fake.deployment.credentials.database_url, "hunter2")
    fake.deployment.save()
    text = result() + page(client, f"/admin/backfills/deployment/{fake.deployment.pk}/change/")
    assert "The database of production failed" in text and "no table log" in text
    assert "hunter2" not in text and fake.deployment.sealed_credentials not in text


def test_a_user_is_added_with_a_role(client):
    fields = {"username": "ana", "role": Role.OPERATOR.value, "password1": "a long one", "password2": "a long one"}
    client.post(f"{USERS}add/", fields)
    assert [group.name for group in User.objects.get(username="ana").groups.all()] == ["operator"]


def test_a_demoted_superuser_is_one_no_more(client):
    user = make_user("superuser")
    client.post(f"{USERS}{user.pk}/change/", {"username": "superuser", "role": Role.VIEWER.value, "is_active": "on"})
    assert role_of(make_user("superuser")) == Role.VIEWER


def test_admins_cannot_lock_themselves_out(client):
    pk = make_user("admin").pk
    assert client.post(f"{USERS}{pk}/change/", {"username": "admin", "role": Role.VIEWER.value}).status_code == 302
    client.post(f"{USERS}{pk}/delete/", {"post": "yes"})
    client.post(USERS, {"action": "delete_selected", "_selected_action": pk, "post": "yes"})
    assert role_of(User.objects.get(pk=pk)) == Role.ADMIN


def test_a_token_is_revoked_and_its_user_can_be_deleted(client, api):
    assert api.token.digest not in page(client, f"/admin/dashboard/apitoken/{api.token.pk}/change/")
    client.post("/admin/dashboard/apitoken/", {"action": "revoke", "_selected_action": api.token.pk})
    api.get("/me", expect=401)

    client.post(f"{USERS}{api.token.user_id}/delete/", {"post": "yes"})
    assert not User.objects.filter(username="operator").exists()
