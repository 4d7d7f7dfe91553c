import re
from typing import Any

from django import forms
from django.contrib import messages
from django.db.models import Count
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_http_methods, require_safe

from backfills.models import Backfill, Dag, Deployment, Finding
from dashboard.views.live import live_page
from dashboard.views.requests import go_to, is_htmx
from scheduler.connecting import BadConnection, Connection, connect
from scheduler.loops import prune


def _secret_field(label: str, help_text: str = "", *, strip: bool = True) -> forms.CharField:
    widget = forms.PasswordInput(attrs={"autocomplete": "new-password"})
    return forms.CharField(
        label=label, help_text=help_text, required=False, max_length=8000, strip=strip, widget=widget
    )


class AddressInput(forms.TextInput):
    def format_value(self, value: Any) -> str | None:
        """An address with a password in it is refused, and must not be shown again either."""
        return re.sub(r"(?<=//).*@|^[^/]*@", "", value or "") or None


class ConnectForm(forms.Form):
    name = forms.CharField(max_length=60, help_text="What to call this Airflow here.")
    database_url = _secret_field(
        "Database address",
        "Paste Airflow's sql_alchemy_conn as it stands: it is only ever read. Leave it blank to use the API alone.",
    )
    api_url = forms.CharField(
        label="Airflow's address",
        widget=AddressInput,
        required=False,
        max_length=500,
        help_text="Such as https://airflow.example.com",
    )
    api_username = forms.CharField(label="User", required=False, max_length=250)
    api_password = _secret_field("Password", strip=False)
    api_token = _secret_field("Or a bearer token")
    api_ca = forms.CharField(
        label="CA certificate",
        required=False,
        max_length=100_000,
        widget=forms.Textarea(attrs={"rows": 2}),
        help_text="PEM text, if the API's certificate is from a CA of your own.",
    )
    is_watch_only = forms.BooleanField(label="Watch only: never change this Airflow", required=False)

    def __init__(self, data: Any, deployment: Deployment | None) -> None:
        stored = {
            name: getattr(deployment, name, "")
            for name in ("name", "api_url", "api_username", "api_ca", "is_watch_only")
        }
        super().__init__(data, initial=stored if deployment else {"name": "production"})
        self.is_new = deployment is None
        self.fields["name"].disabled = not self.is_new

    def clean_name(self) -> str:
        name: str = self.cleaned_data["name"]
        if self.is_new and Deployment.objects.filter(name=name).exists():
            raise forms.ValidationError(f"A deployment named {name} exists. Edit it, or choose another name.")
        return name


@require_safe
def deployment_list(request: HttpRequest) -> HttpResponse:
    deployments = list(Deployment.objects.all())

    def context() -> dict[str, Any]:
        sources = (
            Dag.objects.filter(is_stale=False),
            Backfill.objects.all(),
            Finding.objects.needing_attention(),
        )
        totals = [dict(rows.values_list("deployment").annotate(tally=Count("*"))) for rows in sources]
        return {"rows": [(each, *(total.get(each.pk, 0) for total in totals)) for each in deployments]}

    return live_page(request, "deployments.html", deployments, context)


@sensitive_post_parameters()
@require_http_methods(["GET", "HEAD", "POST"])
def connect_form(request: HttpRequest, pk: int | None = None) -> HttpResponse:
    deployment = None if pk is None else get_object_or_404(Deployment, pk=pk)
    form = ConnectForm(request.POST if request.method == "POST" else None, deployment)
    if form.is_valid():
        try:
            connected = connect(Connection(**form.cleaned_data))
        except BadConnection as error:
            form.add_error(error.field_name, str(error))
        else:
            messages.success(request, f"Connected {connected.name}: Airflow {connected.airflow_version}.")
            return go_to(request, reverse("deployments" if deployment else "overview"))
    # htmx gets only the errors, so the secrets stay in their fields without ever being sent back.
    template = "parts/form_errors.html" if is_htmx(request) else "connect.html"
    return render(request, template, {"form": form, "deployment": deployment})


@require_http_methods(["GET", "HEAD", "POST"])
def remove(request: HttpRequest, pk: int) -> HttpResponse:
    deployment = get_object_or_404(Deployment, pk=pk)
    if request.method != "POST":
        return render(request, "remove_deployment.html", {"deployment": deployment})
    if prune.remove(deployment):
        messages.success(request, f"Removed {deployment.name}.")
    else:
        messages.success(request, f"Disconnected {deployment.name}. Its history is being deleted in the background.")
    return redirect("deployments")
