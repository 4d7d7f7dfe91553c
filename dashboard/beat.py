"""Beat's Celery app: `celery --app dashboard.beat beat`. It reads our settings without starting Django."""

import logging.config
from typing import Any

from celery import Celery, signals

from dashboard.config import environment
from dashboard.runtime.serving import plain_errors
from scheduler.beat import SCHEDULE

with plain_errors(exit_status=2):
    from dashboard import settings

logging.config.dictConfig(settings.LOGGING)
logging.captureWarnings(True)
logger = logging.getLogger(__name__)

app = Celery("backfillwatch", fixups=[])
app.config_from_object(settings, namespace="CELERY")
app.conf.update(CELERY_BEAT_SCHEDULE=SCHEDULE, CELERY_BEAT_SCHEDULER="scheduler.beat:Beat")


@signals.setup_logging.connect
def _keep_our_logging(**details: Any) -> None:
    """Celery leaves logging alone if anything receives this signal."""


@signals.beat_init.connect
def _started(**details: Any) -> None:
    logger.info("Beat has started.")


@signals.after_task_publish.connect
def _is_alive(**details: Any) -> None:
    """A container's health check looks at the age of this file."""
    (environment.home() / "beat.alive").touch()
