from io import StringIO

import pytest
from django.contrib.auth.models import User
from django.core.management import call_command

from backfills.errors import PlainError
from dashboard import roles

pytestmark = pytest.mark.django_db


def create_user(*words):
    output = StringIO()
    call_command("create_user", *words, stdout=output)
    return output.getvalue()


@pytest.mark.parametrize(("words", "role"), [((), "none"), (("--role", "operator"), "operator")])
def test_the_user_has_the_printed_password_and_only_the_role_that_was_given(words, role):
    password = create_user("analyst", "--email", "analyst@example.com", *words).split()[-1]
    user = roles.users().get(username="analyst")
    assert user.check_password(password)
    assert (user.email, roles.granted_role(user).label) == ("analyst@example.com", role)


@pytest.mark.parametrize(
    ("words", "message"),
    [(["Analyst"], "already a user"), (["two words"], "valid username"), (["other", "--email", "x"], "valid email")],
)
def test_a_taken_name_or_a_bad_value_adds_nobody(words, message):
    create_user("analyst")
    with pytest.raises(PlainError, match=message):
        create_user(*words)
    assert User.objects.count() == 1
