"""Compares when downstream dates read their inputs with when those were last written."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime

from django.db.models import Q

from backfills.alerts.raising import connected_at
from backfills.detectors import stale_downstream
from backfills.detectors.stale_downstream import Staleness
from backfills.linking import stale_dates
from backfills.linking.date_rules import DateRule
from backfills.linking.strands import Strand
from backfills.models import ChangedDate, Deployment, Link, StaleDate
from backfills.planning.dates import Span
from backfills.records import UNFINISHED, TaskRecord
from backfills.storage.bulk import Among
from scheduler.leases import Lease
from scheduler.run_history import Run, RunHistory, history_of

DATES_PER_STEP = 300


def judge(deployment: Deployment, lease: Lease) -> bool:
    """Judges the readers of some changed dates, and the dates that are ripe to be reported. True if there were any."""
    if deployment.is_stale or (deployment.lacks_tasks and not deployment.has_usable_api):
        return False
    now, changed = deployment.airflow_now(), defaultdict(set)
    queued = ChangedDate.objects.filter(dag__deployment=deployment).order_by("pk")[:DATES_PER_STEP]
    rows = list(queued.values_list("pk", "dag", "logical_date"))
    for _, dag, date in rows:
        changed[dag].add(date)
    unreported = StaleDate.objects.filter(is_reported=False).values("link")
    links = deployment.links.in_use().filter(Q(upstream__in=changed) | Q(downstream__in=changed) | Q(pk__in=unreported))
    ripe = {
        link: set(stale_dates.ripe(link, now).values_list("logical_date", flat=True)[:DATES_PER_STEP]) for link in links
    }
    if not (rows or any(ripe.values())):
        return False
    verdicts, since = {}, connected_at(deployment.pk)
    with history_of(deployment) as history:
        for link, dates in ripe.items():
            # A run that has just ended may have read its input before that was rebuilt, or read a stale one.
            own = dates | changed[link.downstream_id]
            verdicts[link] = _Judge(link, history, since).verdicts(sorted(changed[link.upstream_id]), own)
    with lease.transaction():
        # A link that was changed meanwhile is judged again from the start.
        unchanged = set(deployment.links.filter(review_due=False).values_list("pk", flat=True))
        for link in (each for each in verdicts if each.pk in unchanged):
            stale_dates.store(link, verdicts[link], ripe[link])
        ChangedDate.objects.filter(Among("id", [pk for pk, *_ in rows])).delete()
        stale_dates.review_findings(deployment, now)
    return bool(rows) or any(dates & verdicts[link].keys() for link, dates in ripe.items())


class _Judge:
    def __init__(self, link: Link, history: RunHistory, since: datetime) -> None:
        self.link, self.history, self.since = link, history, since
        self.strands = [(each, each.rule) for each in link.dated_strands if each.rule]

    def verdicts(self, inputs: Sequence[datetime], own: Collection[datetime]) -> dict[datetime, Staleness | None]:
        """For the readers of these upstream dates, and for these downstream ones. A run at work gets none yet."""
        name, rules = self.link.downstream.name, [rule for _, rule in self.strands]
        spans = [rule.readers_span(Span(date, date)) for rule in rules for date in inputs]
        runs = self.history.runs(name, [*spans, *(Span(date, date) for date in own)])
        runs = {date: run for date, run in runs.items() if date in own or any(r.inputs(date, inputs) for r in rules)}
        found: dict[datetime, Staleness | None] = dict.fromkeys({*own, *runs})
        tasks = self.history.tasks(name, [run.run_id for run in runs.values()]) if runs else {}
        marks, has_read = set(self.link.downstream.never_rerun.values_list("task_id", flat=True)), set[datetime]()
        for strand, rule in self.strands:
            readers = strand.readers(self.link.downstream.definition.graph, marks)
            times = {date: stale_downstream.read_at(tasks.get(run.run_id, ()), readers) for date, run in runs.items()}
            read = {date: at for date, at in times.items() if at}
            has_read |= read.keys()
            for date, verdict in self._stale(strand, rule, read):
                found[date] = min(verdict, found[date] or verdict, key=lambda each: len(each.path))
        return {
            date: verdict
            for date, verdict in found.items()
            if date in has_read or date not in runs or not self._is_unmended(date, runs[date], tasks)
        }

    def _is_unmended(self, date: datetime, run: Run, tasks: Mapping[str, Sequence[TaskRecord]]) -> bool:
        """Whether a run in which no reader has succeeded keeps its verdict: its rebuild is at work, or has failed."""
        has_failed = any(each.state.endswith("failed") for each in tasks.get(run.run_id, ()))
        is_on_record = self.link.stale_dates.filter(logical_date=date, is_reported=True).exists()
        return is_on_record and (run.state in UNFINISHED or has_failed)

    def _stale(
        self, strand: Strand, rule: DateRule, read: Mapping[datetime, datetime]
    ) -> Iterator[tuple[datetime, Staleness]]:
        if not read:
            return
        upstream, windows = self.link.upstream, [window for date in read for window in rule.windows(date)]
        runs = self.history.runs(upstream.name, windows)
        dates = sorted(runs)
        inputs = {date: rule.inputs(date, dates) for date in read}
        # A run's tasks end before it does, so most runs need not be looked into.
        later = {
            each: runs[each]
            for date, at in read.items()
            for each in inputs[date]
            if (end := runs[each].end_date) is None or end > max(at, self.since)
        }
        tasks = self.history.tasks(upstream.name, [run.run_id for run in later.values()]) if later else {}
        writers = strand.writers(upstream.definition.graph)
        written = {date: stale_downstream.written_at(tasks.get(run.run_id, ()), writers) for date, run in later.items()}
        above = stale_dates.passed_on(upstream, strand, min(windows).first, max(each.last for each in windows))
        inherited = {each.logical_date: each for each in above if self.link.downstream.name not in each.path}
        for date, at in read.items():
            rebuilt_at = max(filter(None, map(written.get, inputs[date])), default=None)
            if rebuilt_at and rebuilt_at > max(at, self.since):
                yield date, Staleness(at, rebuilt_at, [upstream.name])
            elif origin := next(filter(None, map(inherited.get, inputs[date])), None):
                yield date, Staleness(at, origin.rebuilt_at, [*origin.path, upstream.name])
