"""Reads a serialized DAG, whose format is Airflow's own. Whatever is not understood is left unknown."""

import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from croniter import croniter

from backfills.linking.ends import End, EndKind, end_of, kind_of
from backfills.planning.definition import Definition, params_to_json
from backfills.planning.facts import Param
from backfills.planning.task_graph import TaskShape, is_idle
from backfills.planning.timetable import Timetable, zone_of

_PACKAGES = ("airflow.timetables.", "airflow.sdk.definitions.timetables.")
_PRESETS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@quarterly": "0 0 1 */3 *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_HAS_WINDOW = {
    "CronTriggerTimetable": True,
    "DeltaTriggerTimetable": True,
    "CronDataIntervalTimetable": False,
    "DeltaDataIntervalTimetable": False,
}


def parse(data: Any, compressed: bytes | None, version_number: int | None = None) -> Definition | None:
    try:
        if compressed:
            data = zlib.decompress(compressed)
        stored = json.loads(data) if isinstance(data, str | bytes) else data
        dag, defaults = stored["dag"], stored.get("client_defaults", {}).get("tasks", {})
        tasks = [task.get("__var", task) for task in dag.get("tasks", ())]
        tasks = [defaults | task.get("partial_kwargs", {}) | task for task in tasks]
        params = {
            name: Param(_plain(each.get("default")), _plain(each.get("schema")) or {}, each.get("description") or "")
            for name, each in dict(dag.get("params") or {}).items()
        }
        timetable, zone_name = _timetable(dag["timetable"]), _zone_name(dag)
        groups = dict(_grouped(dag.get("task_group") or {}))
        if timetable and not timetable.cron and zone_name is not None:
            timetable = replace(timetable, zone_name=zone_name)
        return Definition(
            timetable_class=dag["timetable"]["__type"],
            timetable=timetable,
            catchup=bool(dag.get("catchup")),
            start_date=_time(dag.get("start_date")),
            end_date=_time(dag.get("end_date")),
            past_dependent_tasks=[task["task_id"] for task in tasks if task.get("depends_on_past")],
            param_defaults={name: each.default for name, each in params.items() if each.default is not None},
            params=params_to_json(params),
            version_number=version_number,
            zone_name=zone_name,
            tasks=[_shape(task, groups.get(task["task_id"], ())).to_json() for task in tasks],
            run_timeout_seconds=_plain(dag.get("dagrun_timeout")),
            max_active_tasks=dag.get("max_active_tasks"),
            link_ends=[list(each) for each in _link_ends(dag, tasks)],
            tags=sorted(map(str, _plain(dag.get("tags")) or ())),
            most_failed_runs=dag.get("max_consecutive_failed_dag_runs") or 0,
        )
    except (AttributeError, KeyError, TypeError, ValueError, zlib.error):
        return None


def _shape(task: dict[str, Any], groups: Sequence[str]) -> TaskShape:
    awaited = task.get("external_dag_id") if "Sensor" in task.get("task_type", "") else ""
    return TaskShape(
        task_id=task["task_id"],
        downstream=sorted(task.get("downstream_task_ids", ())),
        groups=groups,
        is_latest_only="LatestOnly" in task.get("task_type", ""),
        is_teardown=bool(task.get("is_teardown")),
        waits_for_downstream=bool(task.get("wait_for_downstream")),
        most_per_dag=task.get("max_active_tis_per_dag"),
        most_per_run=task.get("max_active_tis_per_dagrun"),
        awaited_dag=awaited if isinstance(awaited, str) and "{" not in awaited else "",
        is_setup=bool(task.get("is_setup")),
        is_idle=bool(task.get("_is_sensor") or task.get("_is_empty")) or is_idle(task.get("task_type", "")),
    )


def _link_ends(dag: dict[str, Any], tasks: Sequence[dict[str, Any]]) -> Iterator[End]:
    # A subclass may have any name, but Airflow has noted what it is.
    noted = {each.get("dependency_id"): each.get("dependency_type") for each in dag.get("dag_dependencies") or ()}
    for task in tasks:
        task_id = task["task_id"]
        kind = {"sensor": EndKind.SENSOR, "trigger": EndKind.TRIGGER}.get(noted.get(task_id) or "")
        if kind := kind_of(task.get("task_type", "")) or kind:
            yield end_of(kind, task_id, _plain(task))
        yield from (End(EndKind.OUTLET.value, task_id, name) for name in _assets(task.get("outlets")))
    condition = dag["timetable"].get("__var", {}).get("asset_condition")
    yield from (End(EndKind.INLET.value, target=name) for name in _assets(condition))


def _assets(value: Any) -> Iterator[str]:
    """The names of the assets in a list or a condition. One that is referred to by its URI goes by that."""
    if isinstance(value, dict) and isinstance(name := value.get("name") or value.get("uri"), str):
        yield name
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _assets(each)


def _grouped(group: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each task in a group, with the ids of the groups that hold it."""
    for name, (kind, child) in group.get("children", {}).items():
        yield from [(name, path)] if kind == "operator" else _grouped(child, (*path, name))


def _timetable(stored: dict[str, Any]) -> Timetable | None:
    path, values = stored["__type"], stored["__var"]
    has_window = _HAS_WINDOW.get(path.rpartition(".")[2])
    if has_window is None or not path.startswith(_PACKAGES):
        return None
    delta, window = values.get("delta", 0), values.get("interval", 0)
    if isinstance(delta, dict) or isinstance(window, dict):  # relativedelta, such as "one month"
        return None
    cron = _PRESETS.get(values.get("expression"), values.get("expression", ""))
    timetable = Timetable(
        cron=cron,
        zone_name=values.get("timezone", "UTC"),
        delta_seconds=delta,
        window_seconds=window if has_window else None,
    )
    try:
        return timetable if timetable.zone and (delta > 0 or croniter(cron).get_next()) else None
    except (KeyError, ValueError):  # A zone that this machine lacks, or an expression that never ticks.
        return None


def _zone_name(dag: dict[str, Any]) -> str | int | None:
    """The timetable's own zone, or else that of the DAG's start_date."""
    try:
        name: str | int = dag["timetable"]["__var"].get("timezone") or dag["timezone"]
        zone_of(name)
    except (AttributeError, KeyError, OSError, OverflowError, TypeError, ValueError):
        return None
    return name


def _time(value: Any) -> datetime | None:
    seconds = _plain(value)
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def _plain(value: Any) -> Any:
    """Airflow wraps each dict, and each value that JSON lacks, as {"__type": ..., "__var": ...}."""
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if not isinstance(value, dict):
        return value
    if "__type" in value:
        return _plain(value.get("__var"))
    return {key: _plain(each) for key, each in value.items()}
