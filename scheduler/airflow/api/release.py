"""What differs between Airflow's releases in the routes that the mirror reads."""

from dataclasses import dataclass
from typing import Any

from scheduler.airflow import releases


@dataclass(frozen=True)
class ApiRelease:
    """The release that an API says it is."""

    version: str

    @property
    def name(self) -> str:
        """Such as "3.3"."""
        return ".".join(map(str, releases.numbers(self.version)[:2]))

    @property
    def lists_ordinals(self) -> bool:
        return releases.numbers(self.version) >= (3, 4)


def region_of(task: Any) -> str:
    """The region of a task instance, or of one of its tries. Only a task in a loop has one, from 3.4 on."""
    return f"{task['region_id'].replace('-', '')}/{task['region_index']}" if task.get("loop_iteration") else ""


def region_query(region: str) -> dict[str, str]:
    """The parameters with which a route for one task is told which pass of a loop is meant."""
    return dict(zip(("region_id", "region_index"), region.split("/"), strict=True)) if region else {}


def last_try_begun(task: Any) -> int:
    """The number of a task instance's latest try. From 3.4 on, a pending retry already carries the next."""
    return int(task["try_number"]) - (task["state"] == "up_for_retry" and "retry_at" in task)
