"""The admin site. Importing a module registers its pages."""

from dashboard.admin import alerts, deployments, people, stored
from dashboard.admin.base import ReadOnlyAdmin, choice_filter

__all__ = ["ReadOnlyAdmin", "alerts", "choice_filter", "deployments", "people", "stored"]
