"""Celery's thin callers of the loops."""

from scheduler.celery import WAKE_UP_EXPIRES_SECONDS, app
from scheduler.loops import mirror


@app.task(name="tick")
def tick() -> None:
    """One message per piece of due work, so that a slow deployment delays no other."""
    for deployment_id in mirror.due_ids():
        mirror_deployment.apply_async((deployment_id,), expires=WAKE_UP_EXPIRES_SECONDS)


@app.task(name="mirror")
def mirror_deployment(deployment_id: int) -> None:
    mirror.step(deployment_id)
