"""Celery's thin callers of the loops."""

from types import ModuleType

from scheduler.beat import WAKE_UP_EXPIRES_SECONDS
from scheduler.celery import app
from scheduler.loops import act, api_check, chains, errors, links, mirror, notify, plan, prune, release
from scheduler.loops.notify import heartbeat, send


@app.task(name="tick")
def tick() -> None:
    """Wake every loop that has due work. One message per piece of due work, so that a slow one delays no other."""
    for loop in TASKS:
        wake(loop)


def wake(loop: ModuleType) -> None:
    for pk in loop.due_ids():
        TASKS[loop].apply_async((pk,), expires=WAKE_UP_EXPIRES_SECONDS)


@app.task(name="mirror")
def mirror_deployment(deployment_id: int) -> None:
    mirror.step(deployment_id)


@app.task(name="plan")
def build_plan(plan_id: int) -> None:
    plan.step(plan_id)


@app.task(name="act")
def advance_action(action_id: int) -> None:
    act.step(action_id)
    wake(release)


@app.task(name="release")
def release_runs(backfill_id: int) -> None:
    release.step(backfill_id, stay=True)


@app.task(name="chains")
def follow_chain(chain_id: int) -> None:
    chains.step(chain_id)


@app.task(name="links")
def follow_links(watch_id: int) -> None:
    links.step(watch_id)


@app.task(name="errors")
def read_errors(search_id: int) -> None:
    errors.step(search_id)


@app.task(name="api_check")
def check_api(deployment_id: int) -> None:
    api_check.step(deployment_id)


@app.task(name="notify")
def write_mail(notifier_id: int) -> None:
    notify.step(notifier_id)


@app.task(name="send")
def send_mail(mail_id: int) -> None:
    send.step(mail_id)


@app.task(name="heartbeat")
def ping_heartbeat(heartbeat_id: int) -> None:
    heartbeat.step(heartbeat_id)


@app.task(name="prune")
def delete_old_rows(pruning_id: int) -> None:
    prune.step(pruning_id)


TASKS = {
    errors: read_errors,
    mirror: mirror_deployment,
    api_check: check_api,
    plan: build_plan,
    act: advance_action,
    release: release_runs,
    chains: follow_chain,
    links: follow_links,
    notify: write_mail,
    send: send_mail,
    heartbeat: ping_heartbeat,
    prune: delete_old_rows,
}
