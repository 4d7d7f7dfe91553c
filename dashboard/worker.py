"""The Celery app with our settings: `celery --app dashboard.worker worker`."""

import os
from typing import Any

from celery import signals

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dashboard.settings")
os.environ.setdefault("CELERY_SKIP_CHECKS", "1")

from dashboard.config import environment, logs
from dashboard.runtime import serving
from scheduler.celery import app

__all__ = ["app"]

serving.start(exit_status=2)


@signals.setup_logging.connect
def _keep_our_logging(**details: Any) -> None:
    """Celery leaves logging alone if anything receives this signal."""


@signals.worker_init.connect
def _only_json(**details: Any) -> None:
    """Celery writes its banner and its farewell straight to standard output."""
    if logs.is_json():
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


@signals.task_success.connect
def _worker_is_alive(**details: Any) -> None:
    """A container's health check looks at the age of this file."""
    (environment.home() / "worker.alive").touch()
