"""Prometheus gauges, read from our database at each scrape, so that every web process gives the same answer."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

from django.contrib.auth.models import User
from django.db.models import Count, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_safe
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.registry import Collector

from backfills.detectors.fault import Kind, Severity
from backfills.models import Backfill, Deployment, Finding, Mail
from backfills.progress.outcomes import Outcome
from backfills.progress.status import Status
from backfills.records import Origin
from dashboard.roles import user_of
from dashboard.runtime import liveness

Samples = dict[tuple[str, ...], float]


@csrf_exempt
@never_cache
@require_safe
def metrics(request: HttpRequest) -> HttpResponse:
    return HttpResponse(generate_latest(_Gauges(user_of(request))), content_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Gauges(Collector):
    def __init__(self, user: User) -> None:
        self._user = user

    def collect(self) -> Iterator[GaugeMetricFamily]:
        backfills, found = Backfill.objects.visible_to(self._user), Finding.objects.visible_to(self._user)
        now, deployments = timezone.now(), list(Deployment.objects.visible_to(self._user))
        names = [each.name for each in deployments]

        for name, meaning, findings in (
            ("findings", "Unresolved findings.", found.unresolved()),
            ("findings_needing_attention", "Those not acknowledged.", found.needing_attention()),
        ):
            tally = _zeros(names, Kind, Severity) | _tally(findings, "kind", "severity")
            yield _gauge(name, meaning, tally, "deployment", "kind", "severity")

        tally = _zeros(names, Status) | _tally(backfills.requested(), "status")
        yield _gauge("backfills", "Backfills by true status.", tally, "deployment", "status")

        followed = _zeros(names, (Origin.CATCHUP, Origin.CLEAR), Status)
        followed |= _tally(backfills.followed(), "followed_as", "status")
        yield _gauge("followed", "Catch-ups and clears by status.", followed, "deployment", "origin", "status")

        # Each backfill has its runs summed up already, and there may be millions of them.
        runs = _zeros(names, Outcome)
        for deployment, counts in backfills.requested().values_list("deployment__name", "counts"):
            for outcome, number in counts.items():
                runs[deployment, outcome] = runs.get((deployment, outcome), 0) + number
        yield _gauge("runs", "Runs of backfills by state.", runs, "deployment", "state")

        ages: Samples = {(d.name,): (now - d.mirrored_at).total_seconds() for d in deployments if d.mirrored_at}
        yield _gauge("mirror_age_seconds", "Time since Airflow was last read.", ages, "deployment")
        failing: Samples = {(each.name,): bool(each.error or each.unread_note) for each in deployments}
        yield _gauge(
            "mirror_failing", "1 if the last read of Airflow failed, wholly or in part.", failing, "deployment"
        )

        yield _gauge(
            "outbox_depth", "Messages waiting to be sent.", {(): Mail.objects.visible_to(self._user).pending().count()}
        )
        yield _gauge("loops_up", "1 if the loops are running.", {(): not liveness.loops(now).problem})


def _zeros(*labels: Iterable[str]) -> Samples:
    """A series that is absent at zero is awkward to alert on."""
    return {tuple(map(str, values)): 0 for values in product(*labels)}


def _tally(rows: QuerySet[Any], *fields: str) -> Samples:
    return {row[:-1]: row[-1] for row in rows.values_list("deployment__name", *fields).annotate(Count("pk"))}


def _gauge(name: str, meaning: str, samples: Samples, *labels: str) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"backfillwatch_{name}", meaning, labels=labels)
    for values, number in samples.items():
        gauge.add_metric(values, float(number))
    return gauge
