from collections.abc import Collection
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from django.db import models
from django.utils import timezone

from backfills.date_names import DateNames
from backfills.detectors.fault import UNDONE, Kind
from backfills.following.state import MOST_WAITING, Following
from backfills.models.backfill_queries import ENDED_WITH_TASKS_DUE, BackfillQuerySet
from backfills.models.dag import Dag
from backfills.models.deployment import Deployment
from backfills.models.leased import Leased
from backfills.pacing.pace import Pace
from backfills.planning.definition import timetable_from_json
from backfills.planning.selection import parse_names
from backfills.progress.forecast import Forecast
from backfills.progress.outcomes import UNSETTLED, Outcome
from backfills.progress.reasons import Hold, Wait
from backfills.progress.status import ACTIVE, Status
from backfills.records import BackfillRecord, Expectation, OrderSource, Origin, QueueDigest, own_run_id
from backfills.storage.bulk import Among


class Backfill(Leased):
    """A set of one DAG's dates being run.

    The release loop, whose lease this is, writes an ordered backfill. The mirror writes every other.
    """

    deployment = models.ForeignKey(Deployment, models.CASCADE, related_name="backfills")
    dag = models.ForeignKey(Dag, models.CASCADE, related_name="backfills")

    # As Airflow has it.
    airflow_id = models.BigIntegerField(null=True)
    from_date = models.DateTimeField()
    to_date = models.DateTimeField()
    is_paused = models.BooleanField(default=False)
    max_active_runs = models.IntegerField()
    reprocess = models.CharField(max_length=250)
    conf = models.TextField(blank=True)
    created_by = models.CharField(max_length=512, blank=True)
    created_at = models.DateTimeField()
    completed_at = models.DateTimeField(null=True)
    removed_at = models.DateTimeField(null=True)

    # Only for ordered backfills.
    is_ordered = models.BooleanField(default=False)
    stop_after_failures = models.PositiveIntegerField(null=True, help_text="0: never. Empty: 1 at a cap of one.")
    use_all_slots = models.BooleanField(default=False)
    run_on_latest = models.BooleanField(null=True)
    task_ids = models.JSONField(null=True, help_text="The tasks that it runs. Empty: all.")
    is_cancelled = models.BooleanField(default=False)
    halt_reason = models.TextField(blank=True)
    release_error = models.TextField(blank=True)
    release_wait = models.TextField(blank=True, default="", help_text="What is at work on its next date, if anything.")
    stored_hold = models.JSONField(null=True, help_text="Why no date may be released now; read it through `hold`.")
    stored_pace = models.JSONField(default=dict, help_text="When it may release; read it through `pace`.")
    stops_running = models.BooleanField(default=False, help_text="It was cancelled with its running runs.")
    useful_cap = models.PositiveIntegerField(default=0, help_text="As its plan had it. 0: not known.")
    chain = models.ForeignKey("Chain", models.SET_NULL, null=True, related_name="backfills")
    is_fed = models.BooleanField(default=False, help_text="Some of its dates wait for others of its chain.")

    # Only for catch-ups and clears.
    followed_as = models.CharField(max_length=10, blank=True, default="", db_default="", help_text="Their origin.")
    stored_following = models.JSONField(null=True, help_text="Use it through `following`.")

    # Summed up from its runs.
    status = models.CharField(max_length=20, default=Status.READING.value, db_index=True)
    counts = models.JSONField(default=dict)
    is_reversed = models.BooleanField(default=False)
    stored_forecast = models.JSONField(null=True)
    moved_at = models.DateTimeField(null=True, help_text="When a run was last queued, started or ended.")
    ended_at = models.DateTimeField(null=True)
    queued_id_sum = models.BigIntegerField(default=0)

    # Written by the mirror, for every origin.
    order_source = models.CharField(max_length=20, default=OrderSource.AIRFLOW.value)
    launched_by = models.CharField(max_length=150, blank=True, help_text="Who had us create it in Airflow.")
    stored_wait = models.JSONField(null=True)
    stored_expectation = models.JSONField(null=True, help_text="Empty until looked for; {} if not known.")
    unlisted_queue = models.JSONField(default=list, help_text="The digest of its queued runs that have no ordinal.")

    # Its tasks. See `scheduler.loops.mirror.tasks`.
    wants_tasks = models.BooleanField(null=True, help_text="Whether they are to be read. Empty until decided.")
    tasks_read_upto = models.PositiveIntegerField(null=True, default=0, help_text="Empty once all have been read.")
    stored_habits = models.JSONField(null=True, help_text="What its DAG's scheduled runs do, once a task was skipped.")
    stored_repeats = models.JSONField(null=True, help_text="By task marked “never re-run”, where it had succeeded.")
    repeats_read_upto = models.PositiveIntegerField(default=0, help_text="The last ordinal looked at for those.")
    caveat = models.CharField(max_length=40, blank=True, default="", help_text="How green runs left work undone.")

    dismissed_at = models.DateTimeField(null=True, help_text="When a person took its failures off the overview.")
    dismissed_by = models.CharField(max_length=150, blank=True, default="")

    # While a whole read is due the runs may be partial, and nothing is concluded from them.
    read_due = models.BooleanField(default=True)
    read_upto = models.PositiveIntegerField(default=0, help_text="The last ordinal stored by the read under way.")
    read_at = models.DateTimeField(null=True)
    read_took = models.DurationField(default=timedelta)
    read_error = models.TextField(blank=True, default="", help_text="Why the read that is due has failed.")
    sum_due = models.BooleanField(default=False)
    sum_not_before = models.DateTimeField(null=True, help_text="Until then, a large one is only tallied.")
    review_due = models.BooleanField(default=False, help_text="It has been tallied since it was last summed up whole.")
    revision = models.PositiveBigIntegerField(default=0)

    objects = BackfillQuerySet.as_manager()

    class Meta:
        constraints = [
            # A reset Airflow database reuses ids; the creation time keeps the generations apart.
            models.UniqueConstraint(fields=["deployment", "airflow_id", "created_at"], name="one_mirror_per_backfill"),
        ]
        indexes = [
            models.Index(fields=["deployment"], condition=models.Q(followed_as__gt=""), name="followed_backfills")
        ]

    def __str__(self) -> str:
        return f"{self.dag.name} {self.number}"

    @property
    def number(self) -> str:
        """What pages, mail and commands call it. It is the id in its address, and not Airflow's."""
        return f"#{self.pk}"

    @property
    def origin(self) -> Origin:
        return Origin(self.followed_as or (Origin.ORDERED if self.is_ordered else Origin.NATIVE))

    @property
    def is_native(self) -> bool:
        return not (self.is_ordered or self.followed_as)

    @property
    def is_followed(self) -> bool:
        return bool(self.followed_as)

    @property
    def following(self) -> Following:
        return Following.from_stored(self.stored_following)

    @property
    def is_open_ended(self) -> bool:
        """Whether it is a catch-up with more dates to come than it lists, as with a custom timetable."""
        if self.origin != Origin.CATCHUP or (following := self.following).is_level:
            return False
        return following.timetable is None or self.counts.get(Outcome.WAITING, 0) >= MOST_WAITING

    def following_with(self, **changes: object) -> dict[str, Any]:
        """The value for `stored_following` with these fields changed."""
        return Following.from_stored((self.stored_following or {}) | changes).to_stored()

    @property
    def shares_dag_limit(self) -> bool:
        """Whether Airflow takes its runs for ordinary ones, which count against the DAG's own max_active_runs."""
        return not self.is_native and not self.following.is_under_native

    @property
    def creator(self) -> str:
        """The person who created it. For a native backfill that we created, Airflow knows only our own account."""
        return self.launched_by or self.created_by

    @cached_property
    def typed_request(self) -> dict[str, str]:
        """The fields of its request as they were typed, if it was launched here."""
        return self.actions.exclude(plan=None).values_list("plan__typed", flat=True).first() or {}

    @property
    def launch_note(self) -> str:
        """Why it was asked for, if it was launched here with a note."""
        return (self.chain.root if self.chain else self).typed_request.get("note", "")

    @property
    def overruled(self) -> list[str]:
        """The tasks marked "never re-run" that it was launched to run all the same."""
        return parse_names(self.typed_request.get("overrule_never_rerun", ""))

    @property
    def failure_limit(self) -> int:
        """How many failures stop it. 0 means no limit."""
        return int(self.max_active_runs == 1) if self.stop_after_failures is None else self.stop_after_failures

    @property
    def holds_runs(self) -> bool:
        """Whether Airflow leaves its runs queued, whoever clears them."""
        return self.is_native and (self.is_paused or self.max_active_runs < 1)

    @property
    def is_paused_for_good(self) -> bool:
        """Whether no run of it will ever start.

        A closed native backfill that holds its runs back never starts one again.
        """
        return self.holds_runs and self.completed_at is not None

    def as_record(self) -> BackfillRecord:
        ours = {"dag_id": self.dag.name, "airflow_id": self.airflow_id or 0}
        return BackfillRecord._make(ours[n] if n in ours else getattr(self, n) for n in BackfillRecord._fields)

    @property
    def status_label(self) -> str:
        return UNDONE[Kind(self.caveat)] if self.has_undone_work else Status(self.status).label

    @property
    def has_undone_work(self) -> bool:
        """Whether it has succeeded only by Airflow's colours."""
        return self.status == Status.SUCCESS and self.caveat in UNDONE

    @property
    def are_tasks_read(self) -> bool:
        """Whether the tasks of all its ended runs have been read and judged."""
        if self.tasks_read_upto is not None:
            return False
        is_due = getattr(self, "has_tasks_due", None)
        return not (self.runs.filter(ENDED_WITH_TASKS_DUE).exists() if is_due is None else is_due)

    def ask_for_tasks(self) -> None:
        """Have the mirror read its tasks, if it has passed them over as too many or too old."""
        if not self.wants_tasks and self.tasks_read_upto is not None:
            Backfill.objects.filter(pk=self.pk).update(wants_tasks=True)
            self.wants_tasks = True

    @property
    def is_dismissed(self) -> bool:
        return bool(self.dismissed_at and self.ended_at and self.dismissed_at >= self.ended_at)

    @property
    def is_active(self) -> bool:
        return self.status in ACTIVE

    @property
    def has_conf(self) -> bool:
        return self.conf not in ("", "{}", "null")

    @property
    def total(self) -> int:
        return int(sum(self.counts.values()))

    @property
    def remaining(self) -> int:
        return int(sum(self.counts.get(outcome, 0) for outcome in UNSETTLED))

    @property
    def queue_digest(self) -> QueueDigest:
        return QueueDigest(self.counts.get(Outcome.QUEUED, 0), self.queued_id_sum)

    @property
    def airflow_disagrees(self) -> str:
        """What Airflow says instead, where that would mislead."""
        if not self.is_native or self.removed_at or self.status == Status.READING:
            return ""
        if self.completed_at:
            return "completed" if self.remaining or self.status == Status.EMPTY else ""
        return "" if self.is_active else "in progress"

    def date_names(self, ordinals: Collection[int]) -> DateNames:
        rows = self.runs.filter(Among("ordinal", {1, 2, self.total, *ordinals}))
        dates = rows.values_list("ordinal", "partition_key", "logical_date")
        return DateNames({ordinal: key or date or "" for ordinal, key, date in dates}, self.dag.zone)

    def dates_of(self, ordinals: Collection[int]) -> str:
        """These runs as a sentence names them."""
        return self.date_names(ordinals).of(ordinals)

    def run_id_for(self, logical_date: datetime | None) -> str:
        """The id of the run that an ordered backfill triggers for a date."""
        return own_run_id(str(self.pk), self.created_at, logical_date)

    @property
    def forecast(self) -> Forecast | None:
        if not self.stored_forecast:
            return None
        rate, *times, is_from_history = self.stored_forecast
        earliest, likely, latest = map(datetime.fromisoformat, times)
        return Forecast(rate, earliest, likely, latest, is_from_history)

    @property
    def wait(self) -> Wait | None:
        if not self.stored_wait or not self.is_active or self.read_error:
            return None
        return Wait(**{name: value for name, value in self.stored_wait.items() if name in Wait._fields})

    @property
    def pace(self) -> Pace:
        return Pace.from_stored(self.stored_pace)

    @property
    def hold(self) -> Hold | None:
        return Hold.from_stored(self.stored_hold) if self.stored_hold else None

    @property
    def expectation(self) -> Expectation | None:
        stored = self.stored_expectation or {}
        if not {"timetable", "runs"} <= stored.keys():
            return None
        return Expectation(timetable=timetable_from_json(stored["timetable"]), runs=stored["runs"])

    def was_read_within(self, span: timedelta) -> bool:
        return self.read_at is not None and timezone.now() - self.read_at < span

    def touch(self) -> None:
        """The released name of `mark_changed`."""
        self.mark_changed()

    def mark_changed(self) -> None:
        """Tell open pages that this backfill has changed."""
        self.deployment.mark_backfills_changed([self.pk])
