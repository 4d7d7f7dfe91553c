"""What a plan comes to beyond its own DAG: what it needs, makes stale and triggers, and its chain's other DAGs."""

from collections import Counter
from datetime import tzinfo
from functools import cached_property
from typing import Any

from backfills import wording
from backfills.date_names import name_dates
from backfills.linking.date_rules import DateRule
from backfills.planning.dates import parse_zone
from backfills.planning.facts import ALL_TASKS, PlanIssue, PlannedRun, Step
from backfills.planning.selection import ChosenTasks
from backfills.storage.stored_json import StoredJson


class Touched(StoredJson):
    """Dates of another DAG that a plan needs, or makes stale."""

    dag_id: str = ""
    dates: int = 0
    text: str = ""
    offer: dict[str, str] = {}
    """The field values that would include them."""
    label: str = ""

    @property
    def remark(self) -> PlanIssue:
        return PlanIssue("touched", "dag", self.text, self.offer or None, label=self.label)

    def as_json(self) -> dict[str, Any]:
        return {"dag_id": self.dag_id, "dates": self.dates, "message": self.text, "offer": self.offer or None}


class Triggered(StoredJson):
    """A DAG that Airflow runs by itself when certain tasks do."""

    dag_id: str = ""
    source: str = ""
    task_id: str = ""
    asset: str = ""

    @property
    def text(self) -> str:
        cause = f"updates asset {self.asset}" if self.asset else "runs"
        return f"Airflow triggers {self.dag_id} when task {self.task_id} of {self.source} {cause}."

    def as_json(self) -> dict[str, Any]:
        return {"dag_id": self.dag_id, "upstream_dag_id": self.source, "message": self.text}


class Feed(StoredJson):
    """A rule by which one DAG of a chain waits for another."""

    upstream: str = ""
    downstream: str = ""
    rule: DateRule = DateRule()


class Member(StoredJson):
    """The part of a chain's plan for a DAG other than the one that was asked for."""

    dag_id: str = ""
    rows: list[list[Any]] = []
    tasks: ChosenTasks = ChosenTasks()
    zone_name: str = "UTC"
    code: str = ""

    @cached_property
    def runs(self) -> list[PlannedRun]:
        return [PlannedRun.from_row(row) for row in self.rows]

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(run.step.value for run in self.runs))

    @property
    def zone(self) -> tzinfo:
        return parse_zone(self.zone_name)

    @property
    def text(self) -> str:
        """What it runs, as a sentence."""
        whole = [run.period.date for run in self.runs if run.only == ALL_TASKS]
        dates = name_dates((run.period.date for run in self.runs), self.zone)
        text = f"{wording.count(len(self.rows), 'date')}: {dates}."
        if self.tasks.to_run:
            text += f" It runs {wording.names(self.tasks.to_run, 10)}"
            text += f", but every task on {name_dates(whole, self.zone)}." if whole else "."
        return text

    def as_json(self) -> dict[str, Any]:
        return {
            "dag_id": self.dag_id,
            "counts": {step.value: self.counts.get(step, 0) for step in Step},
            "tasks": self.tasks.to_run or None,
            "spared_tasks": self.tasks.spared,
            "runs": [run.as_json(ordinal) for ordinal, run in enumerate(self.runs, start=1)],
        }


class Reach(StoredJson):
    needs: list[Touched] = []
    stale: list[Touched] = []
    triggered: list[Triggered] = []
    order: list[str] = []
    """The DAGs of its chain, each after those that it reads. It is empty if the plan is no chain's."""
    members: list[Member] = []
    feeds: list[Feed] = []
