"""Marks tasks that must not run twice for a date, such as one that sends mail or charges cards."""

import re
from collections.abc import Collection, Mapping

from django.db import transaction
from django.utils import timezone

from backfills import wording
from backfills.errors import PlainError
from backfills.models import Backfill, Dag, NeverRerun
from backfills.models.action import ActionKind, ActionState
from backfills.planning import selection
from backfills.planning.mode_choice import KnownDag
from backfills.progress.reruns import Marks
from backfills.progress.status import ACTIVE

LONGEST_REASON = 200


@transaction.atomic
def mark(dag: Dag, name: str, reason: str, *, user: str) -> list[NeverRerun]:
    """Marks a task, or each task of a group or a glob. A task that is marked already gets the new reason."""
    name, reason, graph = name.strip(), " ".join(reason.split()), dag.definition.graph
    if len(selection.parse_names(name)) != 1 or "\0" in name:
        raise PlainError("Name one task or group.")
    if not reason or len(reason) > LONGEST_REASON or "\0" in reason:
        raise PlainError(f"Give a reason of at most {LONGEST_REASON} characters, such as “it mails the customers”.")
    if not graph.shapes and not re.fullmatch(r"[\w.-]+", name):
        raise PlainError(f"The tasks of {dag.name} are not known here, so name one task by its id.")
    # Without the DAG's definition, the id is taken on trust. A plan checks it.
    task_ids = graph.in_order(selection.matching(graph, [name])) if graph.shapes else [name]
    if not task_ids:
        raise PlainError(selection.unknown(graph, dag.name, name))
    dag.deployment.lock()
    given = {"reason": reason, "created_by": user, "created_at": timezone.now()}
    marked = [dag.never_rerun.update_or_create(task_id=each, defaults=given)[0] for each in task_ids]
    _note(dag, ActionKind.NEVER_RERUN, f"Marked {wording.names(task_ids)} “never re-run”: {reason}", user)
    return marked


@transaction.atomic
def unmark(dag: Dag, name: str, *, user: str) -> None:
    dag.deployment.lock()
    named = {name, *selection.matching(dag.definition.graph, [name[: selection.LONGEST_NAME]])}
    if not (task_ids := [task_id for task_id in marks(dag) if task_id in named]):
        raise PlainError(f"Task {name[:250]} of {dag.name} is not marked “never re-run”.")
    dag.never_rerun.filter(task_id__in=task_ids).delete()
    _note(dag, ActionKind.ALLOW_RERUN, f"Task {wording.names(task_ids)} may be re-run again.", user)


def _note(dag: Dag, kind: ActionKind, message: str, user: str) -> None:
    """Puts a change into the audit log, and has Airflow's own open backfills looked at again."""
    done = {"state": ActionState.DONE.value, "finished_at": timezone.now(), "due_at": None}
    dag.deployment.actions.create(dag=dag, kind=kind.value, created_by=user, message=message, **done)
    running = dag.backfills.in_airflow().filter(status__in=ACTIVE)
    running.update(repeats_read_upto=0, sum_due=True)
    if not dag.never_rerun.exists():
        running.update(stored_repeats=None)
    dag.deployment.mark_changed()


def marks(dag: Dag, backfill: Backfill | None = None, overruled: Collection[str] = ()) -> Marks:
    """What a clear must heed. A backfill that was launched to re-run a marked task may do so once."""
    task_ids = [each for each in dag.never_rerun.values_list("task_id", flat=True) if each not in overruled]
    return {each: backfill.created_at if backfill and each in backfill.overruled else None for each in task_ids}


def require_marked(dag: Dag, overruled: Collection[str]) -> None:
    if unmarked := sorted(set(overruled) - set(marks(dag))):
        raise PlainError(selection.not_marked(dag.name, unmarked))


def known_dag(dag: Dag | None) -> KnownDag:
    return KnownDag(dag.definition, list(marks(dag))) if dag else KnownDag()


def left_out(dates_by_task: Mapping[str, int]) -> str:
    """An ending for a message, on the marked tasks that were left out."""
    return "".join(
        f" Left {task_id} out on {wording.count(dates, 'date')}: it is marked “never re-run”, and had succeeded."
        for task_id, dates in sorted(dates_by_task.items())
    )
