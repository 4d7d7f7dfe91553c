"""The Celery app. A message is only a wake-up, safe to lose or repeat: due work lives in the database."""

from celery import Celery

TICK_SECONDS = 1
WAKE_UP_EXPIRES_SECONDS = 10

app = Celery("backfillwatch", include=["scheduler.tasks"])
app.config_from_object("django.conf:settings", namespace="CELERY")
app.conf.beat_schedule = {
    "tick": {"task": "tick", "schedule": TICK_SECONDS, "options": {"expires": WAKE_UP_EXPIRES_SECONDS}}
}
