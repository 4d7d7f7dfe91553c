"""How often the mirror asks. A query costs Airflow little; an API request costs it much more."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import NamedTuple, TypeVar

from backfills.models import Deployment

Item = TypeVar("Item")


class PollingPolicy(NamedTuple):
    """How often and how much the mirror asks of one kind of source."""

    # Beat ticks each second, so a wait is rounded up to that.
    while_busy: timedelta
    while_idle: timedelta
    survey_every_seconds: int
    swept_per_survey: int
    shortest_sweep_rest: timedelta
    runs_with_tries_per_cycle: int
    reads_tries_with_ordinals: bool = True
    """A backfill's first read takes in the tries of its finished runs too."""
    rereads_when_resumed: bool = True
    """A backfill is read in full when it is unpaused, although that changes no run."""
    mismatches_reread_per_survey: int = 500
    reads_in_sets: bool = True
    """Many DAGs or backfills are asked about at once. Otherwise each is by itself, and can fail by itself."""
    quiet_rest: int = 20
    """After a cycle that found nothing, the next waits this many times as long as it took."""
    full_read_share: int = 0
    """In a long cycle, full reads may take this many times as long as reading the changes did."""
    runs_with_tasks_per_cycle: int = 500

    def parts(self, items: Iterable[Item], dag_of: Callable[[Item], str]) -> list[tuple[str, list[Item]]]:
        """Split what is to be read into the parts that are asked for together, each with its DAG if it has one."""
        found = defaultdict(list)
        for item in items:
            found["" if self.reads_in_sets else dag_of(item)].append(item)
        return list(found.items())


BY_DATABASE = PollingPolicy(
    while_busy=timedelta(seconds=0.5),
    while_idle=timedelta(seconds=2.5),
    survey_every_seconds=10,
    swept_per_survey=5,
    shortest_sweep_rest=timedelta(minutes=1),
    runs_with_tries_per_cycle=2000,
)
BY_API = PollingPolicy(
    while_busy=timedelta(seconds=1.5),
    while_idle=timedelta(seconds=7.5),
    survey_every_seconds=60,
    swept_per_survey=1,
    shortest_sweep_rest=timedelta(minutes=30),
    runs_with_tries_per_cycle=100,
    reads_tries_with_ordinals=False,
    rereads_when_resumed=False,  # A full read can take a minute.
    mismatches_reread_per_survey=200,
    reads_in_sets=False,
    quiet_rest=0,  # A cycle's time is spent waiting, and the budget of requests already limits it.
    full_read_share=1,  # With dozens of live backfills, the others would otherwise wait for half an hour.
    runs_with_tasks_per_cycle=100,
)


def polling_policy_for(deployment: Deployment) -> PollingPolicy:
    return BY_API if deployment.is_api_only else BY_DATABASE
