"""The Celery app with our settings: `celery -A dashboard.worker worker`, and likewise `beat`."""

import os

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dashboard.settings")
os.environ.setdefault("CELERY_SKIP_CHECKS", "1")

from scheduler.celery import app

__all__ = ["app"]
