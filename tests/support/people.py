from django.contrib.auth.models import Group, User
from django.test import Client

from backfills.models import Team
from dashboard.models import ApiToken
from tests.support.product import PASSWORD


def make_user(role, *, name=None, email=None):
    """Named by default after its role: a group's name, "superuser" or "none"."""
    name = name or role
    if user := User.objects.filter(username=name).first():
        return user
    user = User.objects.create_user(name, email or f"{name}@example.com", PASSWORD, is_superuser=role == "superuser")
    if role not in ("superuser", "none"):
        user.groups.add(Group.objects.get(name=role))
    return user


def make_member(name, role="operator", **scope):
    """A user with no role but that of a team of their own."""
    user = make_user("none", name=name)
    Team.objects.create(name=f"{name}'s", role=role, **scope).members.add(user)
    return user


def browser_of(user):
    client = Client()
    client.force_login(user)
    return client


class ApiClient:
    def __init__(self, user, **limits):
        self.token, self.secret = ApiToken.issue(user, "tests", **limits)
        self.client = Client(enforce_csrf_checks=True, headers={"Authorization": f"Bearer {self.secret}"})

    def get(self, path, expect=200, **query):
        return self._json(self.client.get(f"/api/v1{path}", query), expect)

    def post(self, path, body="", expect=202, **headers):
        return self._json(self.client.post(f"/api/v1{path}", body, "application/json", headers=headers), expect)

    def put(self, path, body, expect=200):
        return self._json(self.client.put(f"/api/v1{path}", body, "application/json"), expect)

    def delete(self, path, expect=204):
        return self._json(self.client.delete(f"/api/v1{path}"), expect)

    def _json(self, response, expect):
        assert response.status_code == expect, response.content
        return response.json()["error"] if expect >= 400 else response.content and response.json()
