"""The runs that one cycle reads through the API.

Runs are asked for by state and by known id: `updated_at_gte` makes Airflow scan its whole table.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from django.db.models import Q

from backfills.models import Backfill, BackfillRun, DagRun, Deployment
from backfills.progress.outcomes import LOST, Outcome
from backfills.progress.status import MOVING
from backfills.records import QUEUED, RUNNING, EventRecord, RunRecord
from scheduler.airflow.api.reader import ApiReader
from scheduler.loops.mirror import setbacks
from scheduler.loops.mirror.ordinals import unlinked_runs
from scheduler.loops.mirror.setbacks import Part
from scheduler.loops.mirror.store import RunKey

MOST_BY_ID = 25
WALKED_BEFORE_LISTING, QUEUE_PAGE = 3, 100


class ApiRuns:
    """Gathers the runs that may have changed, and the backfills whose queues that does not explain."""

    def __init__(self, deployment: Deployment, airflow: ApiReader, events: list[EventRecord], *, survey: bool) -> None:
        self._deployment, self._airflow, self._events, self._is_survey = deployment, airflow, events, survey
        self._present = deployment.backfills.in_airflow().select_related("dag")
        self._our_runs = DagRun.objects.filter(dag__deployment=deployment, removed_at=None)
        self._unread_dags: set[str] = set()
        self.runs: dict[RunKey, RunRecord | None] = {}
        self.unexplained_ids: set[int] = set()
        self.dags_with_starts: set[str] = set()

    def read(self, swept: set[str], moving: list[Backfill]) -> None:
        """Read the runs that are or were at work, the `swept` DAGs' latest, and the heads of the `moving` queues."""
        ours = self._our_runs
        self.runs |= {(run.dag_id, run.run_id): run for run in self._airflow.running_runs()}
        were_running = set(ours.filter(state=RUNNING).values_list("dag__name", "run_id"))
        self.dags_with_starts = {dag_id for dag_id, _ in self.runs.keys() - were_running}
        for dag_id in swept:
            self._try_runs(dag_id, partial(self._sweep_runs, dag_id))
        self._by_id(were_running)
        self._by_id(set(unlinked_runs(self._deployment).values_list("backfill__dag__name", "run_id")[:MOST_BY_ID]))
        # No queue is walked for an ordered backfill, and a short run of one is never seen running.
        ordered = BackfillRun.objects.filter(backfill__is_ordered=True).exclude(outcome__in=LOST)
        released = ordered.filter(dag_run__in=ours.filter(state=QUEUED))
        self._by_id(set(released.values_list("dag_run__dag__name", "dag_run__run_id")[:MOST_BY_ID]))
        # Nor is one of a linked DAG that someone has cleared, whose end can make others stale.
        links = self._deployment.links.filter(is_off=False)
        is_linked = Q(dag__in=links.values("upstream")) | Q(dag__in=links.values("downstream"))
        cleared = ours.filter(is_linked, state=QUEUED, airflow_backfill_id=None, dag__is_paused=False)
        self._by_id(set(cleared.order_by("queued_at", "logical_date").values_list("dag__name", "run_id")[:MOST_BY_ID]))
        named = {(event.dag_id, event.run_id) for event in self._events if event.run_id}
        if len(named) <= MOST_BY_ID:
            self._by_id(named)
        else:  # Reading their backfills whole takes fewer requests.
            touched = self._present.filter(dag__name__in={dag_id for dag_id, _ in named})
            self.unexplained_ids |= {each.as_record().airflow_id for each in touched}
        for backfill in moving:
            self._try_runs(backfill.dag.name, partial(self._walk_queue, backfill))
        for backfill in self._deployment.backfills.followed().filter(status__in=MOVING).select_related("dag"):
            self._try_runs(backfill.dag.name, partial(self._walk_followed_queue, backfill))

        self._settle(set(self.runs))

    def follow_resumed(self, resumed: list[Backfill]) -> None:
        """Walk the queues of backfills that we held as paused. Short runs may have left them unseen."""
        known = set(self.runs)
        for backfill in resumed:
            self._try_runs(backfill.dag.name, partial(self._walk_queue, backfill))
            if backfill.dag.name in self._unread_dags:
                self.unexplained_ids.add(backfill.as_record().airflow_id)
        self._settle(self.runs.keys() - known)

    def _settle(self, keys: set[RunKey]) -> None:
        """Attribute these runs, and drop those of any DAG that could not be read."""
        by_dag = defaultdict(list)
        for run in filter(None, map(self.runs.get, keys)):
            by_dag[run.dag_id].append(run)
        for dag_id, runs in by_dag.items():
            self._try_runs(dag_id, partial(self._attribute, dag_id, runs))
        # Part of a DAG's runs would seem to have passed the rest, so its backfills are read whole instead.
        self.runs = {key: run for key, run in self.runs.items() if key[0] not in self._unread_dags}
        named = {event.dag_id for event in self._events if event.run_id}
        unread = self._present.filter(Q(status__in=MOVING) | Q(dag__name__in=named), dag__name__in=self._unread_dags)
        self.unexplained_ids |= {each.as_record().airflow_id for each in unread}

    def _try_runs(self, dag_id: str, read: Callable[[], None]) -> None:
        if not setbacks.succeeds(self._deployment, Part.RUNS, dag_id, read):
            self._unread_dags.add(dag_id)

    def _attribute(self, dag_id: str, runs: list[RunRecord]) -> None:
        self.runs |= {(dag_id, run.run_id): run for run in self._airflow.attribute(dag_id, runs)}

    def _by_id(self, keys: set[RunKey]) -> None:
        for key in keys - self.runs.keys():
            self._try_runs(key[0], partial(self._read_run, key))

    def _read_run(self, key: RunKey) -> None:
        if key not in self.runs:
            self.runs[key] = self._airflow.run(*key)

    def _sweep_runs(self, dag_id: str) -> None:
        """The DAG's latest runs, and which of ours are purged. `airflow db clean` takes those that started first."""
        latest = self._airflow.latest_runs(dag_id)
        self.runs |= {(dag_id, run.run_id): run for run in latest if run.run_type != "backfill"}
        started = self._our_runs.filter(dag__name=dag_id).exclude(start_date=None)
        earliest = started.order_by("start_date").values_list("run_id", flat=True).first()
        if earliest is None or earliest in {run.run_id for run in latest}:
            return
        if first_start := self._airflow.first_start(dag_id):
            started = started.filter(start_date__lt=first_start)
        if dates := dict(started.values_list("run_id", "logical_date")):
            # One of them may only have been cleared since.
            until = max(filter(None, dates.values())) if all(dates.values()) else None
            surviving = self._airflow.runs_until(dag_id, until)
            self.runs |= {(dag_id, run_id): surviving.get(run_id) for run_id in dates}

    def _walk_queue(self, backfill: Backfill) -> None:
        """Runs leave from the head. Read on to the first still queued that no started run has passed."""
        dag_id, number = backfill.dag.name, backfill.as_record().airflow_id
        queue = backfill.runs.filter(outcome=Outcome.QUEUED).order_by("ordinal")
        for position, run_id in enumerate(queue.values_list("dag_run__run_id", flat=True)[: MOST_BY_ID + 1]):
            if position == MOST_BY_ID:
                self.unexplained_ids.add(number)
                return
            self._read_run((dag_id, run_id or ""))
            if (run := self.runs[dag_id, run_id or ""]) and run.state == QUEUED:
                break
        started = [key[1] for key, run in self.runs.items() if key[0] == dag_id and run and run.state != QUEUED]
        still_queued = queue.exclude(dag_run__run_id__in=started).first()
        if still_queued and queue.filter(dag_run__run_id__in=started, ordinal__gt=still_queued.ordinal).exists():
            self.unexplained_ids.add(number)  # A jump, it seems. That is judged only from a whole read.
        elif self._is_survey and still_queued:
            # Airflow's count is later than ours, so it may be lower by what can start in a moment.
            left = queue.exclude(dag_run__run_id__in=started).count() - self._airflow.count_queued(dag_id)
            if left > 3 * backfill.max_active_runs:
                self.unexplained_ids.add(number)

    def _walk_followed_queue(self, backfill: Backfill) -> None:
        """The oldest runs of a catch-up or a clear go first. If many have left the queue, a page of it is listed."""
        dag_id, queue = backfill.dag.name, backfill.runs.filter(outcome=Outcome.QUEUED).order_by("ordinal")
        head = list(queue.values_list("run_id", "logical_date")[:QUEUE_PAGE])
        for position, (run_id, date) in enumerate(head[:MOST_BY_ID]):
            if position == WALKED_BEFORE_LISTING and date and (last := head[-1][1]):
                listed = self._airflow.runs_within(dag_id, logical_date_gte=date, logical_date_lte=last)
                self.runs |= {(dag_id, run.run_id): run for run in listed if (run.run_id, run.logical_date) in head}
            self._read_run((dag_id, run_id))
            if (run := self.runs[dag_id, run_id]) and run.state == QUEUED:
                break
