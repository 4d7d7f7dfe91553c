"""How often the mirror asks. A query costs Airflow little; an API request costs it much more."""

from datetime import timedelta
from typing import NamedTuple

from backfills.models import Deployment


class PollingPolicy(NamedTuple):
    # Beat ticks each second, so a wait is rounded up to that.
    while_busy: timedelta
    while_idle: timedelta
    survey_every_seconds: int
    swept_per_survey: int
    shortest_sweep_rest: timedelta
    runs_with_tries_per_cycle: int


BY_DATABASE = PollingPolicy(timedelta(seconds=0.5), timedelta(seconds=2.5), 10, 5, timedelta(minutes=1), 500)
BY_API = PollingPolicy(timedelta(seconds=1.5), timedelta(seconds=7.5), 60, 1, timedelta(minutes=30), 100)


def polling_policy_for(deployment: Deployment) -> PollingPolicy:
    return BY_API if deployment.is_api_only else BY_DATABASE
