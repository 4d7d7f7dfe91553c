"""My alerts: subscriptions, silences, the mail itself, and unsubscribing."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import messages
from django.core.paginator import Paginator
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.utils.html import format_html
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_http_methods, require_POST, require_safe

from backfills import wording
from backfills.alerts import outbox, patterns, recipients, silences
from backfills.errors import PlainError
from backfills.hiding import screen
from backfills.models import Deployment, Heartbeat, Mail, Silence, Subscription
from backfills.models.audience import Scope, kind_labels
from backfills.models.mail import MailQuerySet, MailState
from dashboard.roles import Role, role_of, user_of
from dashboard.templatetags.dashboard import clock
from dashboard.views.live import live_page
from dashboard.views.requests import one_at_a_time

PAGE_SIZE = 30
LATEST = 5
HOURS = {1: "1 hour", 4: "4 hours", 24: "1 day", 72: "3 days", 168: "1 week", 720: "30 days"}


class ScopeForm(forms.ModelForm):  # type: ignore[type-arg]
    kinds = forms.MultipleChoiceField(
        choices=lambda: list(kind_labels().items()),
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="None ticked: every kind.",
    )

    def __init__(self, *args: Any, user: object = None, **options: Any) -> None:
        """With a `user`, it offers only the deployments that they may see."""
        super().__init__(*args, **options)
        if isinstance(field := self.fields.get("deployment"), forms.ModelChoiceField):
            field.empty_label = "Every deployment"
            field.queryset = Deployment.objects.visible_to(user) if user else field.queryset

    def clean(self) -> None:
        """Refuse a silence that would hold nothing. A subscription or webhook may be meant for a DAG to come.

        A stale DAG can still have findings, so its silence is stored, with a warning.
        """
        super().clean()
        typed = self.cleaned_data
        is_judged = isinstance(self.instance, Silence) and {"dag_pattern", "deployment"} & set(self.changed_data)
        pattern, deployment = typed.get("dag_pattern", ""), typed.get("deployment")
        if is_judged and (mismatch := patterns.mismatch(pattern, deployment, accepts_stale=True)):
            self.add_error("dag_pattern", mismatch)


class SubscriptionForm(ScopeForm):
    class Meta:
        model = Subscription
        fields = ["address", "least_severity", *Scope.CHOICES]
        help_texts = {"address": "Blank: your account's address."}

    def clean_address(self) -> str:
        typed, user = str(self.cleaned_data["address"]), self.instance.user
        address = (typed or user.email).lower()
        if recipients.has_unsubscribed(address) and role_of(user) < Role.ADMIN:
            raise forms.ValidationError(_unsubscribed(address))
        return typed


def _unsubscribed(address: str) -> str:
    return f"{address} has unsubscribed. To undo that, open the unsubscribe link in a mail it got, or ask an admin."


class SilenceForm(ScopeForm):
    hours = forms.TypedChoiceField(label="For", choices=list(HOURS.items()), coerce=int, initial=4)

    class Meta:
        model = Silence
        fields = ["reason", *Scope.CHOICES]


def _mails(request: HttpRequest) -> MailQuerySet:
    mails = Mail.objects.visible_to(user_of(request))
    return mails.select_related("webhook").defer("content", "alert_ids").order_by("-pk")


def _with_mismatches(scopes: Iterable[Scope]) -> list[tuple[Scope, str]]:
    return [(scope, patterns.scope_mismatch(scope)) for scope in scopes]


def _delivery(request: HttpRequest) -> dict[str, Any]:
    trouble = _mails(request).in_trouble(timezone.now())
    return {"is_sending": bool(settings.EMAIL_HOST), "trouble": trouble.first(), "trouble_count": trouble.count()}


@require_http_methods(["GET", "HEAD", "POST"])
def my_alerts(request: HttpRequest) -> HttpResponse:
    user = user_of(request)
    form = SubscriptionForm(request.POST or None, instance=Subscription(user=user), user=user)
    if form.is_valid():
        with one_at_a_time(request):
            is_new = recipients.subscribe(form.instance)
        said = f"Subscribed {form.instance}." if is_new else "You have that subscription already."
        if mismatch := patterns.scope_mismatch(form.instance):
            messages.warning(request, f"{said} But {mismatch}")
        else:
            messages.success(request, said)
        return redirect("alerts")
    addresses = recipients.addresses_of(user)
    unowned = Subscription.objects.filter(user=None, address__in=addresses)
    in_force = Silence.objects.in_force(timezone.now()).visible_to(user)
    context = {
        **_delivery(request),
        "form": form,
        "subscriptions": _with_mismatches(user.subscriptions.select_related("deployment").order_by("pk")),
        "unowned": _with_mismatches(unowned.select_related("deployment")),
        "addresses": addresses,
        "unsubscribed": [_unsubscribed(address) for address in addresses if recipients.has_unsubscribed(address)],
        "launch_address": recipients.launch_address(user),
        "silences": _with_mismatches(in_force.select_related("deployment").order_by("expires_at")),
        "endable": list(in_force.operable_by(user)),
        "mails": _mails(request).filter(recipient__in=addresses)[:LATEST],
        "heartbeat": Heartbeat.objects.first() if settings.BACKFILLWATCH_HEARTBEAT_URL else None,
    }
    return render(request, "alerts/my_alerts.html", context)


@require_POST
def remove_subscription(request: HttpRequest, pk: int) -> HttpResponse:
    removed, _ = user_of(request).subscriptions.filter(pk=pk).delete()
    if not removed and Subscription.objects.filter(pk=pk).exclude(user=user_of(request)).exists():
        raise Http404
    messages.success(request, "Removed the subscription." if removed else "That subscription is gone already.")
    return redirect("alerts")


@require_POST
def send_test(request: HttpRequest) -> HttpResponse:
    user = user_of(request)
    addresses = recipients.addresses_of(user)
    if not addresses:
        messages.error(request, "There is no address to send it to. Subscribe one first.")
        return redirect("alerts")
    now, tested = timezone.now(), []
    for address in addresses:
        if recipients.has_unsubscribed(address):
            messages.error(request, f"{address} has unsubscribed, so it gets no test mail.")
        elif outbox.has_had_enough_tests(address, now):
            most = outbox.MOST_TESTS_AN_HOUR
            messages.error(request, f"{address} has had {most} test mails in the last hour. Try again later.")
        else:
            is_own = address == user.email.lower()
            with one_at_a_time(request):
                recipient = recipients.Recipient(address)
                outbox.queue_test(recipient, user=user.username, now=now, needs_subscription=not is_own)
            tested.append(address)
    if tested:
        messages.success(request, f"A test mail for {wording.names(tested)} is in the outbox.")
    return redirect("mails" if tested else "alerts")


@require_safe
def mail_list(request: HttpRequest) -> HttpResponse:
    mails = _mails(request)
    if (state := request.GET.get("state")) in MailState.values:
        mails = mails.filter(state=state)
    page = Paginator(mails, PAGE_SIZE).get_page(request.GET.get("page"))
    context = {**_delivery(request), "page": page, "states": MailState.choices}
    revision = (page.paginator.count, context["trouble_count"], [(m.pk, m.state, m.attempts) for m in page])
    return live_page(request, "alerts/mails.html", [], lambda: context, revision)


@require_safe
def mail_page(request: HttpRequest, pk: int) -> HttpResponse:
    mail = get_object_or_404(_mails(request), pk=pk)
    return render(request, "alerts/mail.html", {"mail": mail, "content": screen().data(mail.content)})


@require_http_methods(["GET", "HEAD", "POST"])
def new_silence(request: HttpRequest) -> HttpResponse:
    form = SilenceForm(request.POST or None, user=request.user)
    if form.is_valid():
        try:
            silences.hold_to_rights(form.instance, request.user)
        except PlainError as error:
            form.add_error("dag_pattern", str(error))
    if not form.is_valid():
        return render(request, "alerts/silence.html", {"form": form})
    form.instance.created_by = request.user.get_username()
    form.instance.expires_at = timezone.now() + timedelta(hours=form.cleaned_data["hours"])
    with one_at_a_time(request):
        is_new = silences.add(form.instance, timezone.now())
    if is_new:
        messages.success(request, f"Silenced for {HOURS[form.cleaned_data['hours']]}.")
    else:
        until = clock(form.instance.expires_at)
        messages.success(request, format_html("You have that silence already. It lasts until {}.", until))
    if mismatch := patterns.scope_mismatch(form.instance):
        messages.warning(request, mismatch)
    return redirect("alerts")


@require_POST
def end_silence(request: HttpRequest, pk: int) -> HttpResponse:
    now = timezone.now()
    Silence.objects.in_force(now).filter(pk=pk).update(expires_at=now)
    messages.success(request, "The silence has ended.")
    return redirect("alerts")


@csrf_exempt  # A mail program posts with no cookie. The signature is the proof.
@require_http_methods(["GET", "HEAD", "POST"])
def unsubscribe(request: HttpRequest, token: str) -> HttpResponse:
    """Unsubscribe the address in a signed link. GET only asks, because mail scanners follow every link."""
    address = recipients.address_in(token)
    is_undone = "undo" in request.POST
    if address and request.method == "POST":
        (recipients.allow_again if is_undone else recipients.unsubscribe)(address)
    is_done = address and recipients.has_unsubscribed(address)
    context = {"address": address, "is_done": is_done, "is_undone": is_undone}
    return render(request, "alerts/unsubscribe.html", context, status=200 if address else 404)
