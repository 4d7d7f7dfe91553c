"""What one DAG's definition says of other DAGs. A link is made of such ends."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple


class EndKind(StrEnum):
    SENSOR = "sensor"
    MARKER = "marker"
    TRIGGER = "trigger"
    OUTLET = "outlet"
    INLET = "inlet"
    """The DAG is scheduled on an asset."""


class End(NamedTuple):
    kind: str
    task_id: str = ""
    target: str = ""
    """The other DAG, or the asset. It is empty where only a run of the task can tell."""
    target_tasks: Sequence[str] = ()
    """Ids of tasks or of groups. With none, it is the whole run."""
    is_same_date: bool = False


def kind_of(operator: str) -> EndKind | None:
    """What a task is to other DAGs, by the name of its class."""
    names = {"ExternalTaskMarker": EndKind.MARKER, "TriggerDagRun": EndKind.TRIGGER}
    if "ExternalTask" in operator and "Sensor" in operator:
        return EndKind.SENSOR
    return next((kind for name, kind in names.items() if name in operator), None)


def end_of(kind: EndKind, task_id: str, fields: dict[str, object]) -> End:
    """Reads a task's fields, as they were serialized or as a run has rendered them."""
    target = _literal(fields.get("trigger_dag_id" if kind == EndKind.TRIGGER else "external_dag_id"))
    given = fields.get("external_task_ids")
    listed = given if isinstance(given, list) and given else [fields.get("external_task_id")]
    names = [_literal(each) for each in (*listed, fields.get("external_task_group_id")) if each]
    date = str(fields.get("logical_date") or "{{logical_date}}").replace(" ", "")
    is_same_date = kind == EndKind.MARKER and date in ("{{logical_date}}", "{{logical_date.isoformat()}}", "{{ts}}")
    return End(kind.value, task_id, target, sorted(names) if all(names) else [], is_same_date)


def _literal(value: object) -> str:
    return value[:250] if isinstance(value, str) and "{" not in value and "\0" not in value else ""
