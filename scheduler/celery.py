"""The Celery app. A message is only a wake-up, safe to lose or repeat: due work lives in the database."""

from celery import Celery
from celery.signals import worker_init

from scheduler import pool

app = Celery("backfillwatch", include=["scheduler.tasks"], task_cls="scheduler.wake_ups:WakeUp")
app.config_from_object("django.conf:settings", namespace="CELERY")
# After a reconnect, Celery would take fewer messages for each step still running, however long that hangs.
app.conf.worker_enable_prefetch_count_reduction = False
worker_init.connect(pool.install)
