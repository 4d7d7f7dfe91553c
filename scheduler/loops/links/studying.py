"""Reads what sensors did in past runs, since Airflow does not serialize their offsets."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import Exists, F, OuterRef, Q, QuerySet

from backfills.linking import date_rules
from backfills.linking.ends import EndKind
from backfills.linking.study import Study
from backfills.models import DagRun, Deployment, LinkEnd
from scheduler.access import client_of
from scheduler.airflow.api import linking
from scheduler.airflow.api.client import Client
from scheduler.airflow.api.linking import PastTry
from scheduler.airflow.api.rest import ApiError
from scheduler.leases import Lease

ENDS_PER_STEP = 5
# A week and a day, so that a daily sensor which treats one weekday differently is caught at it.
DATES_STUDIED = 8
DATES_AT_A_CLOCK_CHANGE = 4
CHECKED_AGAIN_AFTER = timedelta(hours=1)
NEEDS_THE_API = "Its rule is learned from its sensor's logs, and those are read through Airflow's API."


def study(deployment: Deployment, lease: Lease) -> bool:
    """Studies some of the ends that are due. True if more are."""
    now = deployment.airflow_now()
    ends = list(_due(deployment, now).select_related("dag")[: ENDS_PER_STEP + 1])
    if ends and not deployment.has_usable_api:
        for end in ends:
            _store(end, Study.from_stored(end.stored_study).model_copy(update={"problem": NEEDS_THE_API}), lease, now)
    elif ends:
        with client_of(deployment, settings.BACKFILLWATCH_API_BUDGET) as client:
            for end in ends:
                _store(end, _studied(end, client, now), lease, now)
    return len(ends) > ENDS_PER_STEP


def _due(deployment: Deployment, now: datetime) -> QuerySet[LinkEnd]:
    """An end is studied again once its DAG has run again: at once until it has its fill of dates, then hourly."""
    ends = LinkEnd.objects.filter(dag__deployment=deployment)
    ends = ends.filter(Q(kind=EndKind.SENSOR) | Q(kind=EndKind.TRIGGER, target=""))
    has_run = Exists(DagRun.objects.filter(dag=OuterRef("dag"), end_date__range=(OuterRef("studied_at"), now)))
    is_old = Q(studied_at__lt=now - CHECKED_AGAIN_AFTER)
    is_due = Q(studied_at=None) | Q(is_old | Q(is_settled=False), has_run)
    if deployment.has_usable_api:
        is_due |= Q(stored_study__problem=NEEDS_THE_API) | (is_old & Q(is_settled=False, dag__is_stale=False))
    return ends.filter(is_due).order_by(F("studied_at").asc(nulls_first=True), "pk")


def _store(end: LinkEnd, found: Study, lease: Lease, now: datetime) -> None:
    is_settled = len(found.samples) >= DATES_STUDIED or bool(end.kind == EndKind.TRIGGER and found.target)
    with lease.transaction():
        LinkEnd.objects.filter(pk=end.pk).update(stored_study=found.to_stored(), studied_at=now, is_settled=is_settled)
        if found.to_stored() != end.stored_study:
            lease.update(relink_due=True)


def _studied(end: LinkEnd, client: Client, now: datetime) -> Study:
    before = Study.from_stored(end.stored_study)
    try:
        return _Student(end, client, before).study(now)
    except ApiError as error:
        if error.is_transient or error.status == 401:
            raise
        return before.model_copy(update={"problem": f"Its sensor's past runs cannot be read. {error}"})


class _Student:
    def __init__(self, end: LinkEnd, client: Client, before: Study) -> None:
        self.end, self.client, self.before = end, client, before
        self.tries: dict[datetime, int] = {}

    def study(self, now: datetime) -> Study:
        end = self.end
        latest = linking.past_tries(self.client, end.dag.name, end.task_id, DATES_STUDIED)
        rendered = (
            linking.shown_by(self.client, end.dag.name, end.as_end(), each) for each in latest if not end.target
        )
        shown = next((each for each in rendered if each.target), None)
        target = end.target or (shown.target if shown else self.before.target)
        found = Study(target=target, target_tasks=list(shown.target_tasks if shown else self.before.target_tasks))
        if end.kind != EndKind.SENSOR or not target:
            return found
        if any(each.map_index >= 0 for each in latest):
            return found.model_copy(update={"problem": "Its sensor is mapped, so it has no one rule."})
        # What is known stays so when the runs or their logs have been purged.
        known = self.before.samples if target == self.before.target else {}
        samples = self._samples(latest, target) or known
        older = self._at_a_clock_change(target, max(samples, default=now)) if samples else {}
        problem = "Its sensor's logs do not say what it looked for." if latest else "Its sensor has not run yet."
        return found.model_copy(update={"samples": samples, "older": older, "tries": self.tries, "problem": problem})

    def _samples(self, tries: Sequence[PastTry], target: str) -> dict[datetime, list[datetime]]:
        known, found = self.before.older | self.before.samples, {}
        for each in tries:
            if not (date := each.logical_date):
                continue
            if self.before.tries.get(date) == each.try_number and date in known:
                dates = known[date]
            else:
                dates = linking.looked_for(self.client, self.end.dag.name, self.end.task_id, each, target)
            if dates:
                found[date], self.tries[date] = dates, each.try_number
        return found

    def _at_a_clock_change(self, target: str, before: datetime) -> dict[datetime, list[datetime]]:
        """Only there does a day of 24 hours differ from a day by the clock."""
        dag = self.end.dag
        zones = [dag.zone, *(each.zone for each in dag.deployment.dags.filter(name=target))]
        changed = max(filter(None, (date_rules.last_clock_change(zone, before) for zone in zones)), default=None)
        if changed is None:
            return {}
        until = changed + timedelta(days=2)
        tries = linking.past_tries(self.client, dag.name, self.end.task_id, DATES_AT_A_CLOCK_CHANGE, until)
        near = [each for each in tries if each.logical_date and each.logical_date > changed - timedelta(days=8)]
        return self._samples(near, target)
