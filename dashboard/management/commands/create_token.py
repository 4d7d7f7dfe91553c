from argparse import ArgumentParser
from typing import Any

from django.contrib.auth.models import User
from django.core.management import BaseCommand

from backfills.errors import PlainError
from dashboard.models import ApiToken
from dashboard.views.account import TokenForm


class Command(BaseCommand):
    help = "Print a new API token, which acts as the given user."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("username")
        parser.add_argument("--name", default="command line", help="what will use it")

    def handle(self, *args: Any, username: str, name: str, **options: Any) -> None:
        user = User.objects.filter(username=username, is_active=True).first()
        if user is None:
            raise PlainError(f"There is no active user named {username!r}.")
        if not TokenForm({"name": name}).is_valid():
            raise PlainError("--name must be 1 to 100 characters.")
        self.stdout.write(ApiToken.issue(user, name)[1])
