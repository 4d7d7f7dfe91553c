"""The Celery app. A message is only a wake-up, safe to lose or repeat: due work lives in the database."""

import os

from celery import Celery
from celery.signals import worker_init

from scheduler import pool

TICK_SECONDS = 1
WAKE_UP_EXPIRES_SECONDS = 10

app = Celery("backfillwatch", include=["scheduler.tasks"], task_cls="scheduler.wake_ups:WakeUp")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.conf.beat_schedule = {
    "tick": {"task": "tick", "schedule": TICK_SECONDS, "options": {"expires": WAKE_UP_EXPIRES_SECONDS}}
}
app.conf.update(
    CELERY_BEAT_SCHEDULER="scheduler.wake_ups:Beat",
    # After a reconnect, Celery would take fewer messages for each step still running, however long that hangs.
    worker_enable_prefetch_count_reduction=False,
)
if os.environ.get("REDIS_URL"):
    # It may vanish without closing its connections.
    app.conf.broker_transport_options = {"socket_timeout": 10, "socket_connect_timeout": 5, "health_check_interval": 10}
worker_init.connect(pool.install)
