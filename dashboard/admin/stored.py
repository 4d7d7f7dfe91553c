"""Read-only: the next cycle would undo an edit to the mirror, and actions are the audit log."""

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.urls import reverse

from backfills.detectors.fault import Kind, Severity
from backfills.models import Action, Backfill, BackfillRun, Dag, DagRun, Finding, LogEvent, Plan, TaskTry
from backfills.models.action import ActionKind, ActionState
from backfills.models.plan import PlanState
from backfills.outcomes import Outcome
from backfills.records import FAILED, QUEUED, RUNNING, SUCCESS, EventKind
from backfills.status import Status
from dashboard.admin.base import ReadOnlyAdmin, choice_filter


@admin.register(Dag)
class DagAdmin(ReadOnlyAdmin):
    list_display = ["name", "deployment", "schedule", "is_paused", "is_stale"]
    list_filter = ["deployment", "is_paused", "is_stale"]
    list_select_related = ["deployment"]
    search_fields = ["name"]

    def view_on_site(self, dag: Dag) -> str:
        return reverse("dag", args=[dag.pk])


@admin.register(Backfill)
class BackfillAdmin(ReadOnlyAdmin):
    list_display = ["number", "dag", "deployment", "status", "from_date", "to_date", "created_by", "created_at"]
    list_filter = ["deployment", choice_filter("status", Status), "is_ordered"]
    list_select_related = ["dag", "deployment"]
    search_fields = ["dag__name", "created_by"]

    def view_on_site(self, backfill: Backfill) -> str:
        return reverse("backfill", args=[backfill.pk])


@admin.register(BackfillRun)
class BackfillRunAdmin(ReadOnlyAdmin):
    list_display = ["ordinal", "backfill", "logical_date", "outcome", "start_date", "end_date"]
    list_filter = ["backfill__deployment", choice_filter("outcome", Outcome)]
    list_select_related = ["backfill__dag"]
    search_fields = ["backfill__dag__name"]

    def view_on_site(self, run: BackfillRun) -> str:
        return reverse("backfill", args=[run.backfill_id], query={"run": run.ordinal})


@admin.register(DagRun)
class DagRunAdmin(ReadOnlyAdmin):
    list_display = ["run_id", "dag", "run_type", "state", "start_date", "end_date", "removed_at"]
    list_filter = ["dag__deployment", choice_filter("state", (QUEUED, RUNNING, SUCCESS, FAILED))]
    list_select_related = ["dag"]
    search_fields = ["dag__name", "run_id"]


@admin.register(TaskTry)
class TaskTryAdmin(ReadOnlyAdmin):
    list_display = ["task_id", "map_index", "try_number", "dag_run", "state"]
    list_filter = ["dag_run__dag__deployment", "is_current"]
    list_select_related = ["dag_run"]
    search_fields = ["task_id", "dag_run__run_id"]


@admin.register(LogEvent)
class LogEventAdmin(ReadOnlyAdmin):
    list_display = ["at", "kind", "deployment", "dag_id", "run_id", "user"]
    list_filter = ["deployment", choice_filter("kind", EventKind)]
    list_select_related = ["deployment"]
    search_fields = ["dag_id", "run_id"]


@admin.register(Finding)
class FindingAdmin(ReadOnlyAdmin):
    list_display = ["summary", "kind", "severity", "dag", "opened_at", "acknowledged_at", "resolved_at"]
    list_filter = ["deployment", choice_filter("kind", Kind), choice_filter("severity", Severity)]
    list_select_related = ["dag"]
    search_fields = ["dag__name", "summary"]

    def view_on_site(self, finding: Finding) -> str:
        return reverse("findings", query={"show": "all", "id": finding.pk})


@admin.register(Plan)
class PlanAdmin(ReadOnlyAdmin):
    list_display = ["__str__", "deployment", "state", "created_by", "created_at"]
    list_filter = ["deployment", choice_filter("state", PlanState)]
    list_select_related = ["deployment"]
    search_fields = ["typed__dag", "created_by"]
    exclude = ["rows"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Plan]:
        return Plan.objects.defer("rows")

    def view_on_site(self, plan: Plan) -> str:
        return reverse("plan", args=[plan.pk])


@admin.register(Action)
class ActionAdmin(ReadOnlyAdmin):
    list_display = ["created_at", "kind", "dag", "state", "created_by", "message"]
    list_filter = ["deployment", choice_filter("kind", ActionKind), choice_filter("state", ActionState)]
    list_select_related = ["dag"]
    search_fields = ["dag__name", "created_by"]

    def view_on_site(self, action: Action) -> str:
        return reverse("action", args=[action.pk])
