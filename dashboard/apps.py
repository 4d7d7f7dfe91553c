from typing import Any

from celery.signals import task_postrun
from django.apps import AppConfig
from django.db.models.signals import post_migrate, post_save


class DashboardConfig(AppConfig):
    name = "dashboard"
    verbose_name = "API"

    def ready(self) -> None:
        from dashboard.auth import throttling
        from dashboard.runtime import liveness

        task_postrun.connect(liveness.after_task)
        post_migrate.connect(_create_groups, sender=self)
        post_save.connect(throttling.unlock_on_new_password, sender="auth.User")


def _create_groups(using: str, **details: Any) -> None:
    from django.contrib.auth.models import Group

    from dashboard.roles import GROUPS

    for role in GROUPS:
        Group.objects.using(using).get_or_create(name=role.label)
