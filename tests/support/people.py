from django.contrib.auth.models import Group, User
from django.test import Client

from dashboard.models import ApiToken
from tests.support.product import PASSWORD


def make_user(role, *, name=None):
    """Named by default after its role: a group's name, "superuser" or "none"."""
    name = name or role
    if user := User.objects.filter(username=name).first():
        return user
    user = User.objects.create_user(name, f"{name}@example.com", PASSWORD, is_superuser=role == "superuser")
    if role not in ("superuser", "none"):
        user.groups.add(Group.objects.get(name=role))
    return user


class ApiClient:
    def __init__(self, user):
        self.token, self.secret = ApiToken.issue(user, "tests")
        self.client = Client(enforce_csrf_checks=True, headers={"Authorization": f"Bearer {self.secret}"})

    def get(self, path, expect=200, **query):
        return self._json(self.client.get(f"/api/v1{path}", query), expect)

    def post(self, path, body="", expect=202, **headers):
        return self._json(self.client.post(f"/api/v1{path}", body, "application/json", headers=headers), expect)

    def _json(self, response, expect):
        assert response.status_code == expect, response.content
        return response.json()["error"] if expect >= 400 else response.json()
