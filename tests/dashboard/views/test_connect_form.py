from dataclasses import replace

import pytest

from backfills.models import Deployment
from dashboard.demo.local_airflow import free_port
from scheduler.connecting import BadConnection, Connection, connect

FORM = "/deployments/new/"


def test_with_no_deployment_the_first_page_is_the_form(admin_client):
    assert b"<h1>Connect Airflow" in admin_client.get("/", follow=True).content


def test_a_working_connection_is_saved(admin_client, airflow_db):
    airflow_db.load("af321_1_healthy")

    response = admin_client.post(FORM, {"name": "production", "database_url": f' "{airflow_db.url}" '}, follow=True)

    assert b"Connected production: Airflow 3.2" in response.content
    assert b"for the first time" in response.content


def test_sending_it_twice_connects_once_and_changes_nothing_that_exists(admin_client, airflow_db):
    fields = {"name": "production", "database_url": airflow_db.load("af332_6_natural_two_schedulers").url}

    assert [admin_client.post(FORM, fields).status_code for _ in range(2)] == [302, 302]
    assert "exists" in admin_client.post(FORM, fields | {"is_watch_only": "on"}).text
    assert not Deployment.objects.get().is_watch_only


def test_of_two_forms_that_race_for_a_name_the_second_changes_nothing(db, airflow_db):
    given = Connection("production", airflow_db.load("af332_6_natural_two_schedulers").url, is_new=True)
    first = connect(given)

    assert connect(given) == first
    with pytest.raises(BadConnection, match="exists"):
        connect(replace(given, is_watch_only=True))


@pytest.mark.parametrize("headers", [{}, {"HX-Request": "true"}])
def test_a_failure_is_named_and_no_secret_is_sent_back(admin_client, headers):
    fields = {
        "name": "production",
        "database_url": f"postgresql://airflow:hunter2@127.0.0.1:{free_port()}/airflow",
        "api_password": "hunter2",
        "api_token": "hunter2",
    }

    html = admin_client.post(FORM, fields, headers=headers).content.decode()

    assert "the connection was refused" in html
    assert "hunter2" not in html
    assert not Deployment.objects.exists()


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"name": "production"}, "exists"),
        ({"name": "my airflow"}, "letters, digits"),
        ({"api_url": "airflow.example.com"}, "should look like"),
        ({"api_url": "http://admin:hunter2@127.0.0.1"}, "Leave the user and password out"),
        ({"api_url": "http://127.0.0.1:1", "api_username": "admin"}, "needs a password"),
        ({"api_token": "hunter2"}, "need the API"),
    ],
)
def test_bad_fields(admin_client, restore, fields, told):
    url = restore("af332_6_natural_two_schedulers").airflow.url

    html = admin_client.post(FORM, {"name": "other", "database_url": url, **fields}).content.decode()

    assert told in html and "hunter2" not in html
    assert Deployment.objects.count() == 1


def test_editing_with_a_blank_secret_keeps_it_and_a_bad_one_loses_nothing(admin_client, restore):
    deployment = restore("af332_6_natural_two_schedulers").deployment
    url = f"/deployments/{deployment.pk}/"

    assert admin_client.post(url, {}).status_code == 302
    assert admin_client.post(url, {"database_url": "nonsense"}).status_code == 200
    assert Deployment.objects.get().credentials == deployment.credentials


def test_removing_asks_first(admin_client, restore):
    url = f"/deployments/{restore('af332_2_open').deployment.pk}/remove/"

    assert b"37 backfills" in admin_client.get(url).content
    assert Deployment.objects.exists()
    admin_client.post(url)
    assert not Deployment.objects.exists()
