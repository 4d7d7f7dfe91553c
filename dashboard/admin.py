"""The admin site. What mirrors Airflow is read-only here: the next cycle would undo an edit."""

from typing import Any

from django.contrib import admin
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.html import format_html

from backfills.models import Action, Backfill, BackfillRun, Dag, DagRun, Deployment, Finding, LogEvent, Plan, TaskTry

admin.site.site_header = admin.site.site_title = "backfillwatch admin"
admin.site.index_title = "Stored data"


class ReadOnlyAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    show_full_result_count = False

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False


@admin.register(Deployment)
class DeploymentAdmin(ReadOnlyAdmin):
    """Connections are entered on the dashboard's own form, which tests them and shows no secret."""

    list_display = ["name", "airflow_version", "database_label", "mirrored_at", "error"]
    fields = [
        "name",
        "airflow_version",
        "database_label",
        "mirrored_at",
        "error",
        "api_url",
        "api_username",
        "connection",
    ]
    search_fields = ["name"]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return True

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        return redirect("connect")

    def connection(self, deployment: Deployment) -> str:
        return format_html('<a href="{}">Edit or remove</a>', reverse("edit_deployment", args=[deployment.pk]))


@admin.register(Dag)
class DagAdmin(ReadOnlyAdmin):
    list_display = ["name", "deployment", "schedule", "is_paused", "is_stale"]
    list_filter = ["deployment", "is_paused", "is_stale"]
    search_fields = ["name"]


@admin.register(Backfill)
class BackfillAdmin(ReadOnlyAdmin):
    list_display = ["airflow_id", "dag", "deployment", "status", "from_date", "to_date", "created_at"]
    list_filter = ["deployment", "status"]
    search_fields = ["dag__name"]


@admin.register(BackfillRun)
class BackfillRunAdmin(ReadOnlyAdmin):
    list_display = ["ordinal", "backfill", "logical_date", "outcome", "start_date", "end_date"]
    list_filter = ["outcome"]
    list_select_related = ["backfill__dag"]
    search_fields = ["backfill__dag__name"]


@admin.register(DagRun)
class DagRunAdmin(ReadOnlyAdmin):
    list_display = ["run_id", "dag", "run_type", "state", "start_date", "end_date", "removed_at"]
    list_filter = ["dag__deployment", "state"]
    search_fields = ["dag__name", "run_id"]


@admin.register(TaskTry)
class TaskTryAdmin(ReadOnlyAdmin):
    list_display = ["task_id", "map_index", "try_number", "dag_run", "state"]
    search_fields = ["task_id", "dag_run__run_id"]


@admin.register(LogEvent)
class LogEventAdmin(ReadOnlyAdmin):
    list_display = ["at", "kind", "deployment", "dag_id", "run_id", "user"]
    list_filter = ["deployment", "kind"]
    search_fields = ["dag_id", "run_id"]


@admin.register(Finding)
class FindingAdmin(ReadOnlyAdmin):
    list_display = ["summary", "kind", "severity", "dag", "opened_at", "acknowledged_at", "resolved_at"]
    list_filter = ["deployment", "kind", "severity"]
    search_fields = ["dag__name", "summary"]


@admin.register(Plan)
class PlanAdmin(ReadOnlyAdmin):
    list_display = ["__str__", "deployment", "state", "created_by", "created_at"]
    list_filter = ["deployment", "state"]
    exclude = ["rows"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Plan]:
        return Plan.objects.defer("rows")


@admin.register(Action)
class ActionAdmin(ReadOnlyAdmin):
    list_display = ["created_at", "kind", "dag", "state", "created_by", "message"]
    list_filter = ["deployment", "kind", "state"]
    search_fields = ["dag__name", "created_by"]
