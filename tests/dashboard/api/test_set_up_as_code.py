import pytest

from backfills.models import Deployment, Silence, Subscription, Team
from tests.support.fake_airflow import URL
from tests.support.people import ApiClient, make_user


@pytest.fixture
def admin(fake):
    return ApiClient(make_user("admin"))


def test_a_deployment_is_connected_changed_and_removed(admin):
    given = {"api_url": URL, "api_username": "admin", "api_password": "s3cret"}
    for _ in range(2):
        made = admin.post("/deployments/cloud/connect", given, expect=200)
    assert made["deployment"]["api_url"] == URL and "s3cret" not in str(made)

    changed = admin.post("/deployments/cloud/connect", {"is_watch_only": True}, expect=200)
    assert changed["deployment"]["is_watch_only"] and Deployment.objects.get(name="cloud").credentials.password
    (fault,) = admin.post("/deployments/other/connect", {"api_url": URL, "api_username": "a"}, expect=422)["details"]
    assert fault["field"] == "api_password"

    admin.post("/deployments/cloud/remove", expect=204)
    assert [each["name"] for each in admin.get("/deployments")["items"]] == ["production"]


def test_a_subscription_is_made_once_and_is_its_users_own(admin, api):
    given = {"deployment": "production", "dag_tag": "finance", "kinds": ["blocked"]}
    made, again = (api.post("/subscriptions/add", given, expect=200) for _ in range(2))

    assert made == again and made["address"] == "operator@example.com" and "No DAG fits" in made["warning"]
    assert "kinds" in api.post("/subscriptions/add", {"kinds": ["odd"]}, expect=422)["message"]
    other = ApiClient(make_user("operator", name="bo"))
    assert (other.get("/subscriptions")["count"], admin.get("/subscriptions")["count"]) == (0, 1)
    other.delete(f"/subscriptions/{made['id']}", expect=404)
    api.delete(f"/subscriptions/{made['id']}")
    assert not Subscription.objects.exists()


def test_a_silence_is_checked_and_made_once(fake, api):
    given = {"dag_pattern": "ord*", "reason": "Upgrade", "hours": 2}
    first, longer = (api.post("/silences/add", given | {"hours": hours}, expect=200) for hours in (2, 5))

    assert first["id"] == longer["id"] and first["expires_at"] < longer["expires_at"]
    assert "Letter case" in api.post("/silences/add", given | {"dag_pattern": "Orders"}, expect=422)["message"]
    assert Silence.objects.count() == 1


def test_a_team_is_replaced_whole_or_not_at_all(admin):
    given = {"role": "operator", "dag_patterns": ["ord*"], "members": ["admin"]}
    assert admin.put("/teams/sales", given)["dags"] == 1
    assert "no user 'nobody'" in admin.put("/teams/sales", {"role": "viewer", "members": ["nobody"]}, 404)["message"]
    assert "is no pattern" in admin.put("/teams/sales", given | {"dag_patterns": ["a, b"]}, 422)["message"]
    assert Team.objects.get().role == "operator"

    assert admin.put("/teams/sales", {"role": "viewer", "dag_tags": ["x"]})["members"] == ["admin"]
    admin.delete("/teams/sales")
    assert admin.get("/teams")["items"] == []
