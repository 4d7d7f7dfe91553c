"""Keeps a DAG paused while an action prepares runs that must not start, and then leaves it as it was."""

from scheduler.loops.act.job import Job


def keep_paused(job: Job, danger: str) -> None:
    """`danger` says what unpausing would do, for the case that the action fails now. Set `was_paused` first."""
    left_paused = f"DAG {job.dag_id} is left paused: {danger}"
    if not job.client.is_dag_paused(job.dag_id):
        job.before_write()
        job.client.set_dag_paused(job.dag_id, True)
        job.typed_memory.if_it_fails = left_paused
        job.save(f"Paused DAG {job.dag_id}.")
    job.typed_memory.if_it_fails = left_paused


def restore(job: Job) -> None:
    if not job.typed_memory.was_paused:
        job.before_write()
        job.client.set_dag_paused(job.dag_id, False)
        job.save(f"Unpaused DAG {job.dag_id}.")
    job.typed_memory.if_it_fails = None
