import re
from typing import Any

from django import forms
from django.contrib import messages
from django.db.models import Count
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_http_methods, require_safe

from backfills.models import Backfill, Dag, Deployment, Finding
from backfills.storage.removal import Losses
from dashboard.views.live import live_page
from dashboard.views.requests import go_to, is_htmx
from scheduler.connecting import AnotherAirflow, BadConnection, Connection, name_is_taken, save
from scheduler.loops import prune

# In the session: the deployment that this person last added, so that their form can be sent again.
LAST_ADDED = "last_added_deployment"


def _secret_field(label: str, help_text: str = "", *, strip: bool = True) -> forms.CharField:
    widget = forms.PasswordInput(attrs={"autocomplete": "new-password"})
    return forms.CharField(
        label=label, help_text=help_text, required=False, max_length=8000, strip=strip, widget=widget
    )


class AddressInput(forms.TextInput):
    def format_value(self, value: Any) -> str | None:
        """The address without any user or password.

        An address with a password in it is refused, and must not be shown again either.
        """
        return re.sub(r"(?<=//).*@|^[^/]*@", "", value or "") or None


class ConnectForm(forms.Form):
    name = forms.CharField(max_length=60, help_text="What to call this Airflow here.")
    database_url = _secret_field(
        "Database address",
        "Paste Airflow's sql_alchemy_conn as it stands: it is only ever read. Leave it blank to use the API alone.",
    )
    drops_database = forms.BooleanField(label="Stop reading the database, and use the API alone", required=False)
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
    accepts_another_airflow = forms.BooleanField(label="Yes, I mean this", required=False)
    keeps_history = forms.BooleanField(required=False, widget=forms.HiddenInput)

    def __init__(self, data: Any, deployment: Deployment | None, last_added: int | None = None) -> None:
        stored = {
            name: getattr(deployment, name, "")
            for name in ("name", "api_url", "api_username", "api_ca", "is_watch_only")
        }
        super().__init__(data, initial=stored if deployment else {"name": "production"})
        self.is_new, self._last_added = deployment is None, last_added
        self.fields["name"].disabled = not self.is_new
        if deployment and deployment.database_label:
            self.fields["database_url"].help_text = "Leave it blank to keep the stored one. It is only ever read."
        else:
            del self.fields["drops_database"]

    def clean_name(self) -> str:
        name: str = self.cleaned_data["name"]
        if self.is_new and Deployment.objects.filter(name=name).exclude(pk=self._last_added or 0).exists():
            raise forms.ValidationError(name_is_taken(name))
        return name


@require_safe
def deployment_list(request: HttpRequest) -> HttpResponse:
    user = request.user
    deployments = list(Deployment.objects.visible_to(user))

    def context() -> dict[str, Any]:
        sources = (
            Dag.objects.visible_to(user).filter(is_stale=False),
            Backfill.objects.visible_to(user),
            Finding.objects.visible_to(user).needing_attention(),
        )
        totals = [dict(rows.values_list("deployment").annotate(tally=Count("*"))) for rows in sources]
        return {"rows": [(each, *(total.get(each.pk, 0) for total in totals)) for each in deployments]}

    return live_page(request, "deployments.html", deployments, context)


@sensitive_post_parameters()
@require_http_methods(["GET", "HEAD", "POST"])
def connect_form(request: HttpRequest, pk: int | None = None) -> HttpResponse:
    deployment = None if pk is None else _present(pk)
    if pk is not None and deployment is None:
        return _gone(request)
    form = ConnectForm(request.POST if request.method == "POST" else None, deployment, request.session.get(LAST_ADDED))
    question = ""
    if form.is_valid():
        try:
            saved, caveat = save(Connection(**form.cleaned_data, is_new=form.is_new))
        except AnotherAirflow as error:
            question = str(error)
            # Each question needs a tick of its own.
            form.data = {**request.POST.dict(), "accepts_another_airflow": "", "keeps_history": not error.starts_afresh}
        except BadConnection as error:
            form.add_error(error.field_name, str(error))
        else:
            if form.is_new:
                request.session[LAST_ADDED] = saved.pk
            if caveat:
                messages.warning(request, caveat)
            else:
                messages.success(request, f"Connected {saved.name}: Airflow {saved.airflow_version}.")
            return go_to(request, reverse("deployments" if deployment else "overview"))
    # htmx gets only the errors, so the secrets stay in their fields without ever being sent back.
    template = "parts/form_errors.html" if is_htmx(request) else "connect.html"
    return render(request, template, {"form": form, "deployment": deployment, "question": question})


@require_http_methods(["GET", "HEAD", "POST"])
def remove(request: HttpRequest, pk: int) -> HttpResponse:
    deployment = _present(pk)
    if deployment is None:
        return _gone(request)
    if request.method != "POST":
        return render(request, "remove_deployment.html", {"deployment": deployment, "losses": Losses.of(deployment)})
    if prune.remove(deployment, user=request.user.get_username()):
        messages.success(request, f"Removed {deployment.name}.")
    else:
        messages.success(request, f"Disconnected {deployment.name}. Its history is being deleted in the background.")
    return redirect("deployments")


def _present(pk: int) -> Deployment | None:
    return Deployment.objects.filter(pk=pk, removal=None).first()


def _gone(request: HttpRequest) -> HttpResponse:
    """A form that removed or replaced its deployment ends here when it is sent again."""
    if request.method != "POST":
        raise Http404
    messages.info(request, "That deployment has already been removed or replaced. Nothing more was changed.")
    return go_to(request, reverse("deployments"))
