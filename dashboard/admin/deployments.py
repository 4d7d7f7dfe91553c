from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.html import format_html

from backfills.errors import PlainError
from backfills.models import Deployment
from dashboard.admin.base import ReadOnlyAdmin
from scheduler.access import client_of, database_of

SUMMARY = ("name", "airflow_version", "database_label", "is_watch_only", "mirrored_at", "error")


@admin.register(Deployment)
class DeploymentAdmin(ReadOnlyAdmin):
    """Lists and tests deployments.

    Connections are entered on the dashboard's own form, which tests them and shows no secret.
    """

    list_display = [*SUMMARY, "connection"]
    list_filter = ["is_watch_only"]
    fields = [*SUMMARY, "api_url", "api_username", "api_state", "api_error", "connection"]
    search_fields = ["name"]
    actions = ["test_connection"]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return True

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        return redirect("connect")

    def connection(self, deployment: Deployment) -> str:
        return format_html('<a href="{}">Edit or remove</a>', reverse("edit_deployment", args=[deployment.pk]))

    @admin.action(description="Test connection")
    def test_connection(self, request: HttpRequest, deployments: QuerySet[Deployment]) -> None:
        for deployment in deployments:
            if deployment.is_being_removed:
                messages.warning(request, f"{deployment.name} is being removed, so it was not tested.")
                continue
            probes = {"database": _database_release} if deployment.database_label else {}
            probes |= {"API": _api_release} if deployment.api_url else {}
            for part, probe in probes.items():
                try:
                    messages.success(request, f"The {part} of {deployment.name} answers: Airflow {probe(deployment)}.")
                except PlainError as error:
                    messages.error(request, f"The {part} of {deployment.name} failed. {error}")


def _database_release(deployment: Deployment) -> str:
    with database_of(deployment) as database:
        return database.release


def _api_release(deployment: Deployment) -> str:
    with client_of(deployment) as client:
        version = client.api.verify()
        if not (client.api.has_credentials or client.api.lets_us_in()):
            raise PlainError("It has no credentials, so its address serves only for links.")
        return version
