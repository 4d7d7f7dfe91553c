"""The demo's backfills and its faults. Each scene is played once, so a restart carries on."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import quote

from backfills.records import UNFINISHED
from dashboard.demo.local_airflow import LocalAirflow
from scheduler.airflow.api.client import Client
from scheduler.airflow.api.rest import Api
from scheduler.airflow.db import staging

DAG_IDS = (
    "orders_daily",
    "ledger_close",
    "invoices_export",
    "payments_sync",
    "clicks_rollup",
    "returns_report",
    "revenue_mart",
    "stock_forecast",
    "store_weekly",
    "sales_weekly",
    "exchange_rates",
)
SUNDAYS = ("2025-03-09", "2025-03-16")
SALES_SUNDAYS = (*SUNDAYS, "2025-03-23")
SALES_DAYS = 21
GAPS_IN_MARCH = (5, 12, 13, 18)
LONG_BACKFILL_DAYS = 1096
SCHEDULER_BATCH = 20


def _day(text: str) -> datetime:
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def _run_id(date: datetime) -> str:
    return f"manual__{date.isoformat()}"


class Scenes:
    def __init__(self, airflow: LocalAirflow, api: Api, say: Callable[[str], None]) -> None:
        self.airflow, self.api, self.say = airflow, api, say
        self.database = airflow.home / "airflow.db"

    def play(self) -> None:
        for dag_id in DAG_IDS:
            self._wait_for_dag(dag_id)
        self._three_years()
        # The pipeline's runs go on beside the other scenes.
        of_runs = (self._hours, self._stranded, self._days, self._out_of_order, self._weeks, self._mismatch)
        of_jobs = (self._gaps, self._sales)
        of_faults = (self._orphan, self._stale, self._hidden_failure, self._blocked, self._failures)
        for scene in (*of_runs, *of_jobs, *of_faults):
            played = self.airflow.home / f"played{scene.__name__}"
            if not played.exists():
                scene()
                played.touch()

    def _three_years(self) -> None:
        if not any(backfill["completed_at"] is None for backfill in self._backfills("orders_daily")):
            self._wait_for_first_runs()
            self.say(f"asking Airflow for a backfill of {LONG_BACKFILL_DAYS:,} days")
            self._create("orders_daily", "2023-01-01", LONG_BACKFILL_DAYS, cap=2, reprocess="completed")

    def _wait_for_first_runs(self) -> None:
        """Creating the long backfill holds SQLite's one writer for so long that a task which starts meanwhile fails."""
        client = Client(self.api)
        self.airflow.wait_for(
            "the runs of sales_daily", lambda: len(client.runs("sales_daily", states=["success"])) == SALES_DAYS
        )

        def have_ended() -> bool:
            query = {"state": list(UNFINISHED), "run_type": "scheduled"}
            runs = self._call("GET", "/dags/~/dagRuns", params=query)["dag_runs"]
            return all(run["dag_id"] == "stock_forecast" for run in runs)  # It has no pool to run in.

        self.airflow.wait_for("the first scheduled runs", have_ended)

    def _stranded(self) -> None:
        backfill = self._create("invoices_export", "2025-03-01", 14, cap=1)
        if backfill["completed_at"] is None:
            self._wait_for_run("invoices_export", "success")
            self._call("PUT", f"/backfills/{backfill['id']}/cancel")
        for run in self._runs("invoices_export", "failed")[-3:]:
            path = f"/dags/invoices_export/dagRuns/{quote(run['dag_run_id'], safe='')}/clear"
            self._call("POST", path, json={"dry_run": False})
        self.say("stranded runs, through the API: cancelled a backfill of invoices_export, then cleared 3 runs")

    def _out_of_order(self) -> None:
        self._set_paused("ledger_close", True)
        backfill = self._create("ledger_close", "2025-01-01", 45, cap=1)
        with staging.hidden_from_scheduler(self.database, backfill["id"], up_to_ordinal=SCHEDULER_BATCH):
            self._set_paused("ledger_close", False)
            self._wait_for_run("ledger_close", "running", "success")
        self.say(
            "out of order, STAGED in Airflow's database: hid 1-20 January of ledger_close from the "
            "scheduler, as a second scheduler's row locks would; Airflow itself then started 21 January"
        )

    def _mismatch(self) -> None:
        self._create("payments_sync", "2025-06-01", 10, cap=2)
        self.say("state mismatch, through the API: one task of payments_sync will exit without reporting back")

    def _orphan(self) -> None:
        staging.leave_empty_backfill(self.database, "returns_report", _day("2025-09-30"), _day("2025-09-01"))
        self.say(
            "orphan backfill, STAGED in Airflow's database: this release refuses a reversed range, "
            "so the row that 3.0 to 3.2.1 leave behind was written for returns_report"
        )

    def _hidden_failure(self) -> None:
        self._create("revenue_mart", "2025-04-01", 12, cap=3)
        self.say("hidden failure, through the API: a task of revenue_mart will fail on 3 dates whose runs end green")

    def _blocked(self) -> None:
        self._create("stock_forecast", "2025-08-01", 5, cap=1)
        self.say("blocked backfill, through the API: stock_forecast waits for pool forecasting, which does not exist")

    def _failures(self) -> None:
        self._create("clicks_rollup", "2025-05-01", 30, cap=2, backwards=True)

    def _hours(self) -> None:
        self._trigger("footfall_hourly", *(timedelta(hours=hour) for hour in range(24)))

    def _days(self) -> None:
        self._wait_until_idle("footfall_hourly")
        self._trigger("footfall_daily", timedelta())
        self._trigger("staffing_daily", timedelta(hours=26))

    def _weeks(self) -> None:
        self._wait_until_idle("footfall_daily", "staffing_daily")
        self._trigger("store_weekly", timedelta(days=-6))

    def _stale(self) -> None:
        self._wait_until_idle("store_weekly")
        for hour in (9, 10, 11):
            run_id = quote(_run_id(_day(SUNDAYS[-1]) + timedelta(hours=hour)), safe="")
            self._call("POST", f"/dags/footfall_hourly/dagRuns/{run_id}/clear", json={"dry_run": False})
        self.say("stale downstream, through the API: cleared 3 hours of footfall_hourly that other DAGs had read")

    def _gaps(self) -> None:
        days = (day for day in range(1, 22) if day not in GAPS_IN_MARCH)
        self._give_runs("exchange_rates", (_day(f"2025-03-{day:02}") for day in days))

    def _sales(self) -> None:
        self._wait_until_idle("sales_daily")
        self._give_runs("sales_weekly", map(_day, SALES_SUNDAYS))
        self._wait_until_idle("sales_weekly")

    def _trigger(self, dag_id: str, *shifts: timedelta) -> None:
        """Gives a DAG a run at these times from each Sunday."""
        self._give_runs(dag_id, (_day(sunday) + shift for sunday in SUNDAYS for shift in shifts))

    def _give_runs(self, dag_id: str, dates: Iterable[datetime]) -> None:
        """Gives a DAG a run on each date, unless an interrupted start has."""
        client = Client(self.api)
        there = {run.logical_date for run in client.runs(dag_id)}
        for date in dates:
            if date not in there:
                body = {"dag_run_id": _run_id(date), "logical_date": date.isoformat()}
                self._call("POST", f"/dags/{dag_id}/dagRuns", json=body)

    def _wait_until_idle(self, *dag_ids: str) -> None:
        client = Client(self.api)
        self.airflow.wait_for(
            f"the runs of {dag_ids[0]}", lambda: not any(client.runs(each, states=UNFINISHED) for each in dag_ids)
        )

    def _create(
        self,
        dag_id: str,
        first: str,
        days: int,
        *,
        cap: int,
        reprocess: str = "none",
        backwards: bool = False,
    ) -> Any:
        """A new backfill, or the one that an interrupted start had already made."""
        if reprocess == "none" and (earlier := self._backfills(dag_id)):
            return earlier[0]
        request = {
            "dag_id": dag_id,
            "from_date": _day(first).isoformat(),
            "to_date": (_day(first) + timedelta(days=days - 1)).isoformat(),
            "max_active_runs": cap,
            "reprocess_behavior": reprocess,
            "run_backwards": backwards,
        }
        return self._call("POST", "/backfills", json=request)

    def _call(self, method: str, path: str, **options: Any) -> Any:
        """On a busy machine, any request may queue for minutes behind SQLite's one writer."""
        return self.api.call(method, path, timeout=600, **options)

    def _backfills(self, dag_id: str) -> list[Any]:
        return list(self._call("GET", "/backfills", params={"dag_id": dag_id, "order_by": "-id"})["backfills"])

    def _runs(self, dag_id: str, *states: str) -> list[Any]:
        query = {"state": states, "run_type": "backfill", "order_by": "logical_date"}
        return list(self._call("GET", f"/dags/{dag_id}/dagRuns", params=query)["dag_runs"])

    def _set_paused(self, dag_id: str, paused: bool) -> None:
        self._call("PATCH", f"/dags/{dag_id}", json={"is_paused": paused})

    def _wait_for_dag(self, dag_id: str) -> None:
        self.airflow.wait_for(f"DAG {dag_id}", lambda: self._call("GET", f"/dags/{dag_id}/tasks"))

    def _wait_for_run(self, dag_id: str, *states: str) -> None:
        self.airflow.wait_for(f"a run of {dag_id}", lambda: self._runs(dag_id, *states))
