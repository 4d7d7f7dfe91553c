from collections.abc import Collection
from enum import StrEnum
from typing import Self

from django.db import models
from django.utils import timezone

from backfills import wording
from backfills.models.action_json import ActionMemory, ControlArguments
from backfills.models.backfill import Backfill
from backfills.models.dag import Dag
from backfills.models.deployment import Deployment
from backfills.models.finding import Finding
from backfills.models.leased import Leased
from backfills.models.plan import Plan
from backfills.models.scoped import ScopedQuerySet
from backfills.rights import Rights, Role

MOST_STEPS = 200
# Not a literal, so that types say what a constraint ensures: an action that is still at work has these links.
_NULL_ONCE_REMOVED: bool = True


class ActionKind(StrEnum):
    LAUNCH = "launch"
    MARK_SUCCESS = "mark_success"
    PAUSE = "pause"
    RESUME = "resume"
    CANCEL = "cancel"
    RETRY = "retry"
    SKIP = "skip"
    SET_CAP = "set_cap"
    SET_STOP_RULE = "set_stop_rule"
    REPAIR = "repair"
    NEVER_RERUN = "never_rerun"
    ALLOW_RERUN = "allow_rerun"
    LINK = "link"
    SET_PACE = "set_pace"
    CONTINUE = "continue"
    STOP = "stop"

    @property
    def label(self) -> str:
        special = {
            "mark_success": "Mark successful",
            "set_cap": "Change the cap",
            "set_stop_rule": "Change the stop rule",
            "skip": "Skip and continue",
            "never_rerun": "Never re-run",
            "allow_rerun": "Allow re-runs",
            "link": "Change a link",
            "set_pace": "Change the pace",
            "stop": "Stop now",
        }
        return special.get(self.value, self.value.capitalize())


class ActionState(StrEnum):
    WORKING = "working"
    ASKING = "asking"
    DONE = "done"
    FAILED = "failed"

    @property
    def label(self) -> str:
        return "Needs an answer" if self == ActionState.ASKING else self.value.capitalize()


class ActionQuerySet(ScopedQuerySet["Action"]):
    def scoped(self, rights: Rights, role: Role) -> Self:
        """To answer a launch is to launch its plan, or the one that has replaced that."""
        rows = super().scoped(rights, role)
        if role < Role.OPERATOR:
            return rows
        rows = rows.exclude(backfill__in=Backfill.objects.in_chains_beyond(rights, role))
        plans = Plan.objects.filter(models.Q(action__in=rows) | models.Q(replaces__action__in=rows))
        barred = plans.exclude(pk__in=plans.scoped(rights, role))
        return rows.exclude(plan__in=barred).exclude(plan__replacement__in=barred)

    def of_deployment(self, name: str) -> Self:
        """The actions of the deployment with this name, and of any removed one that had it."""
        return self.filter(models.Q(deployment__name=name) | models.Q(deployment=None, former_deployment=name))

    def with_dag_like(self, text: str) -> Self:
        return self.filter(models.Q(dag__name__icontains=text) | models.Q(dag=None, former_dag__icontains=text))


class Action(Leased):
    """A stored intent to change Airflow, with the steps done so far. Actions are the audit log.

    One that outlives its deployment has finished, and links to nothing. No loop meets such an action, but whatever
    lists all actions does, and must use `deployment_name` and `dag_name`.
    """

    deployment = models.ForeignKey(Deployment, models.CASCADE, null=_NULL_ONCE_REMOVED, related_name="actions")
    dag = models.ForeignKey(Dag, models.CASCADE, null=_NULL_ONCE_REMOVED, related_name="actions")
    backfill = models.ForeignKey(Backfill, models.CASCADE, null=True, related_name="actions")
    plan = models.OneToOneField(Plan, models.RESTRICT, null=True, related_name="action")
    finding = models.ForeignKey(Finding, models.CASCADE, null=True, related_name="repairs")
    kind = models.CharField(max_length=20)
    arguments = models.JSONField(default=dict)
    created_by = models.CharField(max_length=150)
    created_at = models.DateTimeField(default=timezone.now)

    state = models.CharField(max_length=20, default=ActionState.WORKING.value)
    message = models.TextField(blank=True, help_text="What it is waiting for, what it asks, or how it ended.")
    steps = models.JSONField(default=list)
    memory = models.JSONField(default=dict, help_text="What it needs to carry on after a crash.")
    finished_at = models.DateTimeField(null=True)
    is_queued = models.BooleanField(default=False, help_text="A launch that waits for its DAG, and holds nothing up.")

    # What it was about, once its deployment has been removed.
    former_deployment = models.CharField(max_length=60, blank=True)
    former_dag = models.CharField("former DAG", max_length=250, blank=True)
    former_backfill = models.CharField(max_length=40, blank=True)
    former_request = models.JSONField(default=dict, help_text="Its plan's fields, as typed.")

    objects = ActionQuerySet.as_manager()

    STOPPED_BY_HAND = models.Q(memory__has_key="stopped_by")

    class Meta:
        constraints = [
            models.CheckConstraint(
                condition=models.Q(deployment__isnull=False, dag__isnull=False) | models.Q(finished_at__isnull=False),
                name="unfinished_action_has_its_dag",
            ),
            models.UniqueConstraint(
                fields=["backfill", "kind"],
                condition=models.Q(finished_at=None),
                name="one_unfinished_action_of_a_kind",
            ),
            models.UniqueConstraint(
                fields=["dag"],
                condition=models.Q(finished_at=None, plan__isnull=False, is_queued=False),
                name="one_launch_at_a_time",
            ),
            models.UniqueConstraint(
                fields=["finding"], condition=models.Q(finished_at=None), name="one_repair_at_a_time"
            ),
        ]
        indexes = [models.Index(fields=["due_at"], condition=models.Q(finished_at=None), name="unfinished_actions")]

    def __str__(self) -> str:
        return f"{self.kind_label} ({self.pk})"

    @property
    def typed_memory(self) -> ActionMemory:
        """`memory` as it is now, typed. What is assigned to it is saved by the next `store`."""
        return ActionMemory.over(self.memory)

    @property
    def typed_arguments(self) -> ControlArguments:
        """A control's `arguments`, typed. Read those of a repair with the model of its finding's facts."""
        return ControlArguments.from_stored(self.arguments)

    @property
    def is_of_removed_deployment(self) -> bool:
        return self.deployment_id is None

    @property
    def deployment_name(self) -> str:
        return self.former_deployment or self.deployment.name

    @property
    def dag_name(self) -> str:
        return self.former_dag or self.dag.name

    @property
    def backfill_number(self) -> str:
        return self.backfill.number if self.backfill else self.former_backfill

    @property
    def kind_label(self) -> str:
        return ActionKind(self.kind).label

    @property
    def state_label(self) -> str:
        return "Queued" if self.is_queued and self.state == ActionState.WORKING else ActionState(self.state).label

    @property
    def can_be_stopped(self) -> bool:
        """Whether a person may end it now: while it asks or is queued, or a long retry works through its stretches."""
        is_long = self.is_queued or self.typed_memory.works_in_stretches
        return self.state == ActionState.ASKING or (self.finished_at is None and is_long)

    def add_step(self, text: str) -> None:
        self.steps = [*self.steps[1 - MOST_STEPS :], {"at": timezone.now().isoformat(), "text": text}]

    def add_overruling(self, task_ids: Collection[str]) -> None:
        """Record that its person has confirmed that these tasks, marked "never re-run", are to run again."""
        if task_ids:
            self.add_step(f"{self.created_by} overruled “never re-run” for {wording.names(sorted(task_ids), 20)}.")

    def finish(self, state: ActionState, message: str) -> None:
        if state == ActionState.FAILED:
            message = f"{message} {self.typed_memory.if_it_fails or ''}".strip()
        self.state, self.message, self.finished_at, self.due_at = state.value, message, timezone.now(), None

    def store(self) -> None:
        """Save its progress, and tell open pages."""
        fields = ["backfill", "state", "message", "steps", "memory", "finished_at", "due_at", "is_queued"]
        self.save(update_fields=fields)
        (self.backfill or self.deployment).mark_changed()
