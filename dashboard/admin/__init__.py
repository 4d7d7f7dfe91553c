"""The admin site. Importing a module registers its pages."""

from dashboard.admin import deployments, people, stored
from dashboard.admin.base import ReadOnlyAdmin, choice_filter

__all__ = ["ReadOnlyAdmin", "choice_filter", "deployments", "people", "stored"]

import dashboard.alert_admin  # noqa: F401
