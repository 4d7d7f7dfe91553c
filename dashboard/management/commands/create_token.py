from argparse import ArgumentParser
from typing import Any

from django.contrib.auth.models import User
from django.core.management import BaseCommand

from backfills.errors import PlainError
from dashboard.views.account import TokenForm


class Command(BaseCommand):
    help = "Print a new API token, which acts as the given user."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("username")
        parser.add_argument("--name", default="command line", help="what will use it")
        parser.add_argument("--days", default="", metavar="N", help="after which it expires (default: never)")
        parser.add_argument("--role", default="", choices=["viewer", "operator"], help="the highest that it acts with")
        parser.add_argument("--deployment", default="", metavar="NAME", help="the only one that it reaches")
        parser.add_argument("--dag-pattern", default="", metavar="PATTERN", help="the only DAGs that it reaches")

    def handle(self, *args: Any, username: str, name: str, **options: Any) -> None:
        user = User.objects.filter(username=username, is_active=True).first()
        if user is None:
            raise PlainError(f"There is no active user named {username!r}.")
        form = TokenForm({"name": name, **options}, user=user)
        if "name" in form.errors:
            raise PlainError("--name must be 1 to 100 characters.")
        for field, errors in form.errors.items():
            raise PlainError(f"--{field.replace('_', '-')}: {errors[0]}")
        self.stdout.write(form.issue(user))
