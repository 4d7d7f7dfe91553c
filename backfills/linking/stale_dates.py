"""Keeps the stale dates of links, and the findings on them. Callers that write hold the deployment's lock."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta

from django.db.models import Exists, OuterRef, Q, QuerySet

from backfills import findings
from backfills.alerts.raising import connected_at
from backfills.detectors import stale_downstream
from backfills.detectors.fault import Kind
from backfills.detectors.stale_downstream import Staleness
from backfills.linking.strands import Strand, overlap
from backfills.models import BackfillRun, ChangedDate, Dag, DagRun, Deployment, Link, StaleDate
from backfills.progress.outcomes import UNSETTLED
from backfills.progress.status import ACTIVE, MOVING
from backfills.records import UNFINISHED, Origin, RunRecord
from backfills.storage import bulk

# A re-run that has not ended by then is stuck, and no longer a reason to keep quiet.
LONGEST_RERUN = timedelta(hours=12)


def note_runs(deployment: Deployment, runs: Sequence[RunRecord]) -> None:
    """Queues the dates of those among these new, changed or gone runs that have ended, and are of a linked DAG."""
    ended = [run for run in runs if run.logical_date and run.end_date]
    if not ended:
        return
    pairs = deployment.links.filter(is_off=False).values_list(
        "upstream__name", "upstream", "downstream__name", "downstream"
    )
    linked = {name: pk for pair in pairs for name, pk in (pair[:2], pair[2:])}
    if ended := [run for run in ended if run.dag_id in linked]:
        since = connected_at(deployment.pk)
        queue((linked[run.dag_id], run.logical_date) for run in ended if run.end_date and run.end_date >= since)


def queue(dates: Iterable[tuple[int, datetime | None]]) -> None:
    """Has the readers of these dates judged. Each comes with the id of its DAG."""
    bulk.insert(ChangedDate, ("dag", "logical_date"), list(set(dates)))


def start_over(link: Link) -> None:
    """Has every date of a link that has changed judged again."""
    dates = list(link.stale_dates.values_list("logical_date", flat=True))
    queue((link.downstream_id, date) for date in dates)
    if link.is_off:
        link.stale_dates.all().delete()
    else:
        rebuilt = link.upstream.runs.filter(end_date__gte=connected_at(link.deployment_id), logical_date__isnull=False)
        queue(rebuilt.values_list("dag", "logical_date"))
        queue(StaleDate.objects.filter(link__downstream=link.upstream).values_list("link__downstream", "logical_date"))
    Link.objects.filter(pk=link.pk).update(review_due=False)


def passed_on(dag: Dag, strand: Strand, first: datetime, last: datetime) -> QuerySet[StaleDate]:
    """The dates of a DAG in a span on which what a strand reads of it is stale."""
    graph = dag.definition.graph
    writers, links = strand.writers(graph), dag.reads.filter(is_off=False)
    feeding = [link for link in links if any(overlap(each.onward(graph), writers) for each in link.dated_strands)]
    return StaleDate.objects.filter(link__in=feeding, logical_date__range=(first, last), is_reported=True)


def ripe(link: Link, now: datetime) -> QuerySet[StaleDate]:
    """The unreported dates that no work under way is going to change."""
    unreported = link.stale_dates.filter(is_reported=False)
    if not unreported.exists() or _is_being_rebuilt(link.upstream, now):
        return unreported.none()
    date = {"logical_date": OuterRef("logical_date")}
    backfills = link.downstream.backfills.filter(status__in=ACTIVE)
    is_covered = Exists(BackfillRun.objects.filter(backfill__in=backfills, outcome__in=UNSETTLED, **date))
    return unreported.exclude(is_covered | Exists(_at_work(link.downstream, now).filter(**date)))


def _at_work(dag: Dag, now: datetime) -> QuerySet[DagRun]:
    return dag.runs.filter(state__in=UNFINISHED, removed_at=None, queued_at__gt=now - LONGEST_RERUN)


def _is_being_rebuilt(dag: Dag, now: datetime) -> bool:
    """Whether a backfill of it is moving, or an older date of it is running again."""
    moving = dag.backfills.filter(Q(chain=None) | Q(chain__status__in=MOVING), status__in=MOVING)
    if moving.exclude(followed_as=Origin.CATCHUP).exclude(moved_at__lt=now - LONGEST_RERUN).exists():
        return True
    ended = dag.runs.filter(removed_at=None, end_date__isnull=False, logical_date__isnull=False)
    newest = ended.order_by("-logical_date").values_list("logical_date", flat=True).first()
    is_rerun = Q(clear_number__gt=0) | (Q(logical_date__lt=newest) if newest else Q())
    return not dag.is_paused and _at_work(dag, now).filter(is_rerun).exists()


def store(link: Link, verdicts: Mapping[datetime, Staleness | None], ripe_dates: Iterable[datetime]) -> None:
    """Stores how some dates stand. Those that were ripe before they were judged, and are still stale, are reported."""
    stored = link.stale_dates.filter(logical_date__range=(min(verdicts), max(verdicts))) if verdicts else ()
    rows = {each.logical_date: each for each in stored}
    to_report, new, for_readers = set(ripe_dates), [], []
    for date, verdict in verdicts.items():
        row = rows.get(date)
        if row is None:
            new += [StaleDate(link=link, logical_date=date, **verdict._asdict())] if verdict else []
            continue
        if verdict is None:
            row.delete()
        elif verdict != row.verdict or (date in to_report and not row.is_reported):
            row.is_reported |= date in to_report
            StaleDate.objects.filter(pk=row.pk).update(**verdict._asdict(), is_reported=row.is_reported)
        else:
            continue
        for_readers += [(link.downstream_id, date)] * row.is_reported
    StaleDate.objects.bulk_create(new)
    queue(for_readers)


def review_findings(deployment: Deployment, now: datetime) -> None:
    """Brings the finding of each link in line with its reported dates."""
    rows = deployment.findings.filter(kind=Kind.STALE_DOWNSTREAM)
    stored, has_news = {(each.dag_id, each.key): each for each in rows}, False
    is_stale = Exists(StaleDate.objects.filter(link=OuterRef("pk"), is_reported=True))
    for link in deployment.links.in_use().filter(is_stale):
        dates = link.stale_dates.filter(is_reported=True).order_by("logical_date")
        stale = [(each.logical_date, Staleness(*each.verdict)) for each in dates]
        fault = stale_downstream.detect(link.upstream.name, link.downstream.name, link.downstream.zone, stale)
        finding = stored.pop((link.downstream_id, fault.key), None)
        has_news |= findings.record(fault, finding, dag=link.downstream, backfill=None, now=now)
    for finding in (each for each in stored.values() if each.resolved_at is None or each.is_closed_by_hand):
        finding.resolved_at, has_news = now, True
        finding.save(update_fields=["resolved_at"])
    if has_news:
        deployment.mark_changed()
