import secrets
from argparse import ArgumentParser
from typing import Any

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.core.management import BaseCommand
from django.db import transaction

from backfills.errors import PlainError
from dashboard import roles
from dashboard.roles import Role

ROLES = {role.label: role for role in (Role.SIGNED_IN, *roles.GROUPS)}


class Command(BaseCommand):
    help = "Add a user, and print their first password."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("username")
        parser.add_argument("--email", default="", help="where their mail goes")
        parser.add_argument(
            "--role", default="none", choices=ROLES, help="over every DAG (default none: only what their teams give)"
        )

    def handle(self, *args: Any, username: str, email: str, role: str, **options: Any) -> None:
        if User.objects.filter(username__iexact=username).exists():
            raise PlainError(f"There is already a user named {username!r}.")
        user, password = User(username=username, email=email), secrets.token_urlsafe(12)
        user.set_password(password)
        try:
            user.full_clean()
        except ValidationError as error:
            raise PlainError(" ".join(error.messages)) from None
        with transaction.atomic():
            user.save()
            roles.set_role(user, ROLES[role])
        self.stdout.write(f"Added {user}. Their password, shown only once: {password}")
