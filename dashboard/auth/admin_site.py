from typing import Any

from django.contrib.admin import AdminSite
from django.http import HttpRequest

from dashboard.auth.access import ADMIN_SITE, may_use

SECTIONS = {"backfills": "Backfills and alerts", "auth": "People", "dashboard": "API", "axes": "Sign-ins"}


class RoleAdminSite(AdminSite):
    site_header = site_title = "backfillwatch admin"
    index_title = "Administration"
    # The lists need the width.
    enable_nav_sidebar = False

    def has_permission(self, request: HttpRequest) -> bool:
        """Whether the user may use the admin site. The role decides, not Django's staff flag."""
        return may_use(request.user, ADMIN_SITE)

    def get_app_list(self, request: HttpRequest, app_label: str | None = None) -> list[Any]:
        apps = {app["app_label"]: app for app in super().get_app_list(request, app_label)}
        named = [apps.pop(label) | {"name": name} for label, name in SECTIONS.items() if label in apps]
        return [*named, *apps.values()]
