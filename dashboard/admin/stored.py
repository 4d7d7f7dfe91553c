"""Read-only: the next cycle would undo an edit to the mirror, and actions are the audit log."""

from datetime import datetime

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.urls import reverse

from backfills.detectors.fault import Kind, Severity
from backfills.models import (
    Action,
    Backfill,
    BackfillRun,
    Chain,
    Dag,
    DagRun,
    Finding,
    Link,
    LogEvent,
    NeverRerun,
    Plan,
    TaskTry,
)
from backfills.models.action import ActionKind, ActionState
from backfills.models.plan import PlanState
from backfills.progress.outcomes import Outcome
from backfills.progress.status import Status
from backfills.records import FAILED, QUEUED, RUNNING, SUCCESS, EventKind
from dashboard.admin.base import ReadOnlyAdmin, choice_filter


def _covering(start: datetime, end: datetime) -> QuerySet[Backfill]:
    return Backfill.objects.filter(from_date__lt=end, to_date__gte=start)


@admin.register(Dag)
class DagAdmin(ReadOnlyAdmin):
    list_display = ["name", "deployment", "schedule", "is_paused", "is_stale"]
    list_filter = ["deployment", "is_paused", "is_stale"]
    list_select_related = ["deployment"]
    search_fields = ["name", "deployment__name", "schedule"]
    backfill_path = "backfills"

    def view_on_site(self, dag: Dag) -> str:
        return reverse("dag", args=[dag.pk])


@admin.register(Backfill)
class BackfillAdmin(ReadOnlyAdmin):
    list_display = ["number", "dag", "origin", "deployment", "status", "from_date", "to_date", "creator", "created_at"]
    list_filter = ["deployment", choice_filter("status", Status), "is_ordered", "followed_as"]
    list_select_related = ["dag", "deployment"]
    search_fields = ["dag__name", "deployment__name", "created_by", "launched_by"]
    run_fields = ["runs__dag_run__run_id"]
    date_fields = ["created_at"]
    label_fields = {"status": Status}
    backfill_path = ""
    dag_path = "dag"

    def between(self, start: datetime, end: datetime) -> Q:
        return super().between(start, end) | self.of_backfills(_covering(start, end))

    def view_on_site(self, backfill: Backfill) -> str:
        return reverse("backfill", args=[backfill.pk])


@admin.register(BackfillRun)
class BackfillRunAdmin(ReadOnlyAdmin):
    list_display = ["ordinal", "backfill", "logical_date", "outcome", "start_date", "end_date"]
    list_filter = ["backfill__deployment", choice_filter("outcome", Outcome)]
    list_select_related = ["backfill__dag"]
    search_fields = ["backfill__dag__name", "backfill__deployment__name"]
    run_fields = ["dag_run__run_id", "partition_key"]
    date_fields = ["logical_date"]
    label_fields = {"outcome": Outcome}
    numbered = ("ordinal", "ordinal")
    backfill_path = "backfill"
    dag_path = "backfill__dag"

    def view_on_site(self, run: BackfillRun) -> str:
        return reverse("backfill", args=[run.backfill_id], query={"run": run.ordinal})


@admin.register(DagRun)
class DagRunAdmin(ReadOnlyAdmin):
    list_display = ["run_id", "dag", "run_type", "state", "start_date", "end_date", "removed_at"]
    list_filter = ["dag__deployment", choice_filter("state", (QUEUED, RUNNING, SUCCESS, FAILED))]
    list_select_related = ["dag"]
    search_fields = ["dag__name", "dag__deployment__name"]
    run_fields = ["run_id", "partition_key", "state"]
    date_fields = ["logical_date"]
    backfill_path = "places__backfill"
    dag_path = "dag"


@admin.register(TaskTry)
class TaskTryAdmin(ReadOnlyAdmin):
    list_display = ["task_id", "map_index", "try_number", "dag_run", "state"]
    list_filter = ["dag_run__dag__deployment", "is_current"]
    list_select_related = ["dag_run"]
    search_fields = ["task_id", "dag_run__dag__name", "dag_run__dag__deployment__name"]
    run_fields = ["dag_run__run_id", "state"]
    date_fields = ["dag_run__logical_date"]
    numbered = ("try", "try_number")
    backfill_path = "dag_run__places__backfill"
    dag_path = "dag_run__dag"


@admin.register(LogEvent)
class LogEventAdmin(ReadOnlyAdmin):
    list_display = ["at", "kind", "deployment", "dag_id", "run_id", "user"]
    list_filter = ["deployment", choice_filter("kind", EventKind)]
    list_select_related = ["deployment"]
    search_fields = ["dag_id", "deployment__name", "user"]
    run_fields = ["run_id"]
    date_fields = ["at"]
    label_fields = {"kind": EventKind}
    backfill_path = ""

    def of_backfills(self, backfills: QuerySet[Backfill]) -> Q:
        """The events of their runs, which an event names by Airflow's ids."""
        found = Q(pk__in=[])
        for backfill in backfills.select_related("dag"):
            run_ids = backfill.runs.values("dag_run__run_id")
            found |= Q(deployment=backfill.deployment_id, dag_id=backfill.dag.name, run_id__in=run_ids)
        return found


@admin.register(Finding)
class FindingAdmin(ReadOnlyAdmin):
    list_display = ["summary", "kind", "severity", "dag", "opened_at", "acknowledged_at", "resolved_at"]
    list_filter = ["deployment", choice_filter("kind", Kind), choice_filter("severity", Severity)]
    list_select_related = ["dag"]
    search_fields = ["dag__name", "deployment__name", "summary", "facts__run_id", "facts__task_id"]
    date_fields = ["opened_at"]
    label_fields = {"kind": Kind, "severity": Severity}
    numbered = ("finding", "pk")
    backfill_path = "backfill"
    dag_path = "dag"

    def between(self, start: datetime, end: datetime) -> Q:
        return super().between(start, end) | self.of_backfills(_covering(start, end))

    def view_on_site(self, finding: Finding) -> str:
        return reverse("findings", query={"show": "all", "id": finding.pk})


@admin.register(Plan)
class PlanAdmin(ReadOnlyAdmin):
    list_display = ["__str__", "deployment", "state", "created_by", "created_at"]
    list_filter = ["deployment", choice_filter("state", PlanState)]
    list_select_related = ["deployment"]
    search_fields = [
        "typed__dag",
        "deployment__name",
        "created_by",
        "typed__from_date",
        "typed__to_date",
        "typed__dates",
    ]
    date_fields = ["created_at"]
    label_fields = {"state": PlanState}
    numbered = ("plan", "pk")
    backfill_path = "action__backfill"
    exclude = ["rows"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Plan]:
        return Plan.objects.defer("rows")

    def view_on_site(self, plan: Plan) -> str:
        return reverse("plan", args=[plan.pk])


@admin.register(NeverRerun)
class NeverRerunAdmin(ReadOnlyAdmin):
    """They are changed on a DAG's page, which puts each change into the audit log."""

    list_display = ["task_id", "dag", "reason", "created_by", "created_at"]
    list_filter = ["dag__deployment"]
    list_select_related = ["dag"]
    search_fields = ["task_id", "dag__name", "dag__deployment__name", "reason", "created_by"]
    backfill_path = "dag__backfills"

    def view_on_site(self, mark: NeverRerun) -> str:
        return f"{reverse('dag', args=[mark.dag_id])}#never-rerun"


@admin.register(Link)
class LinkAdmin(ReadOnlyAdmin):
    """They too are changed on a DAG's page."""

    list_display = ["__str__", "deployment", "is_off"]
    list_filter = ["deployment", "is_off"]
    list_select_related = ["deployment", "upstream", "downstream"]
    search_fields = ["upstream__name", "downstream__name", "deployment__name"]
    backfill_path = "downstream__backfills"

    def view_on_site(self, link: Link) -> str:
        return reverse("dag", args=[link.downstream_id], fragment="links")


@admin.register(Chain)
class ChainAdmin(ReadOnlyAdmin):
    list_display = ["__str__", "deployment", "status", "ended_at"]
    list_filter = ["deployment", choice_filter("status", Status)]
    list_select_related = ["deployment", "root__dag"]
    search_fields = ["root__dag__name", "deployment__name", "root__created_by"]
    date_fields = ["ended_at"]
    label_fields = {"status": Status}
    numbered = ("chain", "pk")
    backfill_path = "backfills"

    def view_on_site(self, chain: Chain) -> str:
        return reverse("chain", args=[chain.pk])


@admin.register(Action)
class ActionAdmin(ReadOnlyAdmin):
    list_display = ["created_at", "kind", "dag_name", "deployment_name", "state", "created_by", "message"]
    list_filter = ["deployment", choice_filter("kind", ActionKind), choice_filter("state", ActionState)]
    list_select_related = ["dag", "deployment"]
    search_fields = ["dag__name", "deployment__name", "created_by", "message", "former_dag", "former_deployment"]
    date_fields = ["created_at"]
    label_fields = {"kind": ActionKind, "state": ActionState}
    numbered = ("action", "pk")
    backfill_path = "backfill"

    def of_removed_backfills(self, number: str, dag: str | None) -> Q:
        return Q(former_backfill=number) & (Q(former_dag__iexact=dag) if dag else Q())

    def is_a_dag(self, name: str) -> bool:
        return super().is_a_dag(name) or Action.objects.filter(deployment=None, former_dag__iexact=name).exists()

    def view_on_site(self, action: Action) -> str:
        return reverse("action", args=[action.pk])
