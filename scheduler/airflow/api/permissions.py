"""Says which of Airflow's permissions a request needs, and finds out which ones an account lacks.

Permissions and roles have the names that the FAB auth manager gives them. The simple one has the same roles.
"""

import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

if TYPE_CHECKING:  # Its errors name permissions, so it imports this module.
    from scheduler.airflow.api.rest import Api

_RUN, _TASK = "/dags/{dag}/dagRuns/{run}", "/dags/{dag}/dagRuns/{run}/taskInstances/none"
_NO_RUN = "backfillwatch_checks_its_rights"
# Airflow's processes log their own starts, in rows that name no DAG.
_STARTS = "&".join(f"included_events=cli_{name}" for name in ("scheduler", "api_server", "dag_processor", "triggerer"))


class Right(NamedTuple):
    """One thing that we ask of Airflow, and what an account needs for it."""

    work: str
    permissions: str
    role: str
    """The lowest of Airflow's own roles that has them."""
    routes: str
    """A pattern for the method and path of the requests that need it."""
    probe: str = ""
    """A request that needs it and changes nothing: it names no real run, and is a dry run or is incomplete."""
    body: dict[str, Any] | None = None

    @property
    def advice(self) -> str:
        return f"It needs {self.permissions}, as role {self.role} has."


_EDIT = "“can edit on DAGs”"
_ON_3_0 = "User (on Airflow 3.0, Op)"
# The first whose routes match a request is the one that it needs.
RIGHTS = {
    "event_log": Right(
        "read the event log",
        "“can read on Audit Logs”",
        "Admin",
        "GET /eventLogs",
        "GET /eventLogs?dag_id={dag}&run_id={run}",
    ),
    "whole_event_log": Right(
        "read the log rows that name no DAG",
        "“can read on All Audit Logs”",
        "Admin",
        routes="$^",
        probe=f"GET /eventLogs?limit=1&{_STARTS}",
    ),
    "task_logs": Right(
        "read tasks' logs", "“can read on Task Logs”", "Viewer", r"GET /dags/.*/logs/\d+$", f"GET {_TASK}/logs/1"
    ),
    "xcoms": Right(
        "read XComs", "“can read on XComs”", "Viewer", "GET /dags/.*/xcomEntries/", f"GET {_TASK}/xcomEntries/none"
    ),
    "runs": Right(
        "read runs",
        "“can read on DAG Runs” and “can read on DAGs”",
        "Viewer",
        "GET /dags/[^/]+/dagRuns(/[^/]+)?$",
        f"GET {_RUN}",
    ),
    "tasks": Right(
        "read tasks",
        "“can read on Task Instances” and “can read on DAG Runs”",
        "Viewer",
        "GET /dags/[^/]+/(tasks|dagRuns/)|POST /dags/.*/taskInstances/list$",
        f"GET {_TASK}",
    ),
    "dags": Right("read DAGs", "“can read on DAGs”", "Viewer", "GET /dags"),
    "backfills": Right(
        "read backfills",
        "“can read on DAG Runs” and, on Airflow 3.0, “can read on Backfills”",
        "Viewer",
        "GET /backfills",
        "GET /backfills?dag_id={dag}&limit=1",
    ),
    "pools": Right("read pools", "“can read on Pools”", "Viewer", "GET /pools", "GET /pools?limit=1"),
    "assets": Right(
        "read assets",
        "“can read on Assets” and “can read on Asset Aliases”",
        "Viewer",
        "GET /assets",
        "GET /assets?dag_ids={dag}&limit=1",
    ),
    "create_backfills": Right(
        "plan or create backfills",
        f"{_EDIT}, “can create on DAG Runs” and, on Airflow 3.0, “can create on Backfills”",
        _ON_3_0,
        "POST /backfills",
        "POST /backfills/dry_run",
    ),
    "control_backfills": Right(
        "pause or cancel backfills",
        f"{_EDIT}, “can edit on DAG Runs” and, on Airflow 3.0, “can edit on Backfills”",
        _ON_3_0,
        "PUT /backfills",
    ),
    "clear_tasks": Right(
        "clear tasks",
        f"{_EDIT}, “can edit on DAG Runs” and “can edit on Task Instances”",
        "User",
        "POST /dags/[^/]+/clearTaskInstances|PATCH /dags/.*/taskInstances/",
        "POST /dags/{dag}/clearTaskInstances",
        {"dag_run_id": _NO_RUN, "dry_run": True},
    ),
    "create_runs": Right("create runs", f"{_EDIT} and “can create on DAG Runs”", "User", "POST /dags/[^/]+/dagRuns$"),
    "clear_runs": Right(
        "clear or mark runs",
        f"{_EDIT} and “can edit on DAG Runs”",
        "User",
        "(POST|PATCH) /dags/[^/]+/dagRuns/",
        f"POST {_RUN}/clear",
        {"dry_run": True},
    ),
    "pause_dags": Right("pause or unpause DAGs", _EDIT, "User", "PATCH /dags"),
}


def advice_for(method: str, path: str) -> str:
    """What an account needs for a request that Airflow has forbidden it."""
    request = f"{method} {path.partition('/api/v2')[2]}"
    return next((right.advice for right in RIGHTS.values() if re.match(right.routes, request)), "")


def wanted(*, reads_log: bool, writes: bool, release: tuple[int, ...]) -> list[str]:
    """The rights that a deployment needs, of those that can be tried."""
    codes = [code for code, right in RIGHTS.items() if right.probe and (writes or right.probe.startswith("GET"))]
    codes = [code for code in codes if code != "whole_event_log" or release >= (3, 4)]
    return [code for code in codes if reads_log or "event_log" not in code]


def lacking(api: "Api", codes: Collection[str], dag_id: str = "") -> dict[str, str]:
    """Of these rights, those that the account lacks or that could not be tried, each with a sentence.

    They are tried on one DAG: by default, the first that the account sees. With no DAG, nothing is tried.
    """
    dag_id = dag_id or _first_dag(api)
    return {code: text for code in codes if dag_id and (text := _try(api, code, dag_id))}


def still_lacking(api: "Api", before: Mapping[str, str], *, writes: bool, release: tuple[int, ...]) -> dict[str, str]:
    """Try again the rights that were missing. One that is no longer needed is dropped."""
    missing = {code: before[code] for code in wanted(reads_log=True, writes=writes, release=release) if code in before}
    # Airflow 3.0 logs even the dry run of a clear, and its log is not ours to fill.
    codes = [code for code in missing if release >= (3, 1) or not RIGHTS[code].body]
    if not (codes and (dag_id := _first_dag(api))):
        return missing
    return {code: text for code, text in missing.items() if code not in codes} | lacking(api, codes, dag_id)


def _first_dag(api: "Api") -> str:
    dags = api.call("GET", "/dags", params={"limit": 1, "order_by": "dag_id"})["dags"]
    return dags[0]["dag_id"] if dags else ""


def _try(api: "Api", code: str, dag_id: str) -> str:
    """What to say of one right. Nothing, if the account has it."""
    right = RIGHTS[code]
    method, path = right.probe.format(dag=quote(dag_id), run=_NO_RUN).split()
    body = (right.body or {"dag_id": dag_id}) if method == "POST" else None
    answer = api.attempt(method, path, json=body)
    if answer.status_code not in (200, 400, 403, 404, 422):
        return f"It is not yet known whether the API account may {right.work}: Airflow answered {answer.status_code}."
    # Airflow leaves out the rows that may not be read, and refuses nothing.
    is_hidden = code == "whole_event_log" and answer.is_success and not answer.json().get("event_logs")
    if not (answer.status_code == 403 or is_hidden):
        return ""
    where = f" of {dag_id}" if body else ""  # A role may change only some DAGs.
    return f"The API account {'seems unable to' if is_hidden else 'may not'} {right.work}{where}. {right.advice}"
