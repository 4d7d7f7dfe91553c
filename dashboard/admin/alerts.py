"""The admin pages of alerts."""

from collections import Counter
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.widgets import AdminSplitDateTime
from django.core.validators import URLValidator
from django.db.models import DateTimeField, QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html

from backfills import wording
from backfills.alerts import outbox, patterns, silences
from backfills.alerts.recipients import Recipient, allow_again, has_unsubscribed, subscribe
from backfills.models import Mail, Silence, Subscription, Webhook
from backfills.models.mail import MailState
from backfills.storage.batches import batched
from dashboard.views.alerts import ScopeForm
from dashboard.views.requests import one_at_a_time
from scheduler.loops.notify.channels import apprise

SCOPE = list(Subscription.CHOICES)


class ScopeAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    form = ScopeForm
    list_select_related = ["deployment"]

    @admin.display(description="alerts")
    def scope(self, row: Subscription | Webhook | Silence) -> str:
        return row.scope_text

    def changeform_view(self, request: HttpRequest, *args: Any, **options: Any) -> HttpResponse:
        with one_at_a_time(request):
            return super().changeform_view(request, *args, **options)

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        super().save_related(request, form, formsets, change)
        if mismatch := patterns.scope_mismatch(form.instance):
            self.message_user(request, mismatch, messages.WARNING)


@admin.action(description="Send a test", permissions=["change"])
def send_test(page: ScopeAdmin, request: HttpRequest, rows: QuerySet[Subscription] | QuerySet[Webhook]) -> None:
    chosen = {row.recipient: row if isinstance(row, Webhook) else None for row in rows if row.recipient}
    for address in list(filter(has_unsubscribed, chosen)):
        del chosen[address]
        page.message_user(request, f"{address} has unsubscribed, so it gets no test mail.", messages.WARNING)
    with one_at_a_time(request):
        for key, webhook in chosen.items():
            outbox.queue_test(Recipient(key, webhook), user=request.user.get_username(), now=timezone.now())
    if chosen:
        page.message_user(request, f"Put {wording.count(len(chosen), 'test')} in the outbox.")


@admin.register(Subscription)
class SubscriptionAdmin(ScopeAdmin):
    fields = ["user", "address", "least_severity", *SCOPE]
    list_display = ["__str__", "user", "least_severity", "scope", "created_at"]
    list_filter = ["deployment", "least_severity"]
    list_select_related = ["deployment", "user"]
    search_fields = ["address", "user__username", "user__email", "dag_pattern"]
    actions = [send_test]

    def save_model(self, request: HttpRequest, obj: Subscription, form: Any, change: bool) -> None:
        if change:
            obj.address = obj.address.lower()
            obj.save()
            allow_again(obj.recipient)
        else:
            subscribe(obj)


class LabelledDateTime(AdminSplitDateTime):
    """A date box and a time box, each with a label. Django's has no label for either of its boxes."""

    def __init__(self, attrs: dict[str, Any] | None = None) -> None:
        super().__init__(attrs)
        for box, label in zip(self.widgets, ("Date", "Time"), strict=True):
            box.attrs["aria-label"] = label


@admin.register(Silence)
class SilenceAdmin(ScopeAdmin):
    formfield_overrides = {DateTimeField: {"widget": LabelledDateTime}}
    fields = ["reason", "expires_at", *SCOPE]
    list_display = ["reason", "scope", "created_by", "created_at", "expires_at", "in_force"]
    list_filter = ["deployment"]
    search_fields = ["reason", "created_by", "dag_pattern"]

    @admin.display(boolean=True)
    def in_force(self, silence: Silence) -> bool:
        return silence.expires_at > timezone.now()

    def save_model(self, request: HttpRequest, obj: Silence, form: Any, change: bool) -> None:
        obj.created_by = obj.created_by or request.user.get_username()
        if change:
            obj.save()
        else:
            silences.add(obj, timezone.now())


def _check_address(url: str) -> None:
    if Webhook.channel_of(url) == "webhook":
        URLValidator(["http", "https"])(url)
    elif reason := apprise.refusal(url):
        raise forms.ValidationError(reason)


class WebhookForm(ScopeForm):
    new_url = forms.CharField(
        label="URL",
        validators=[_check_address],
        widget=forms.PasswordInput({"autocomplete": "new-password", "class": "vTextField"}),
        help_text=(
            "An https address that takes Slack's format, or one of Apprise's, such as pagerduty://… or workflows://… "
            "for Teams. It is stored encrypted and never shown again. When editing, leave it blank to keep it."
        ),
    )

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.fields["new_url"].required = self.instance.pk is None


@admin.register(Webhook)
class WebhookAdmin(ScopeAdmin):
    form = WebhookForm
    fields = ["name", "new_url", "least_severity", *SCOPE]
    list_display = ["name", "channel", "least_severity", "scope", "created_at"]
    search_fields = ["name"]
    actions = [send_test]

    def save_model(self, request: HttpRequest, obj: Webhook, form: Any, change: bool) -> None:
        if url := form.cleaned_data["new_url"]:
            obj.url = url
        obj.save()
        if url:
            outbox.note_mended(obj.recipient)
            obj.mails.filter(state=MailState.PENDING).update(due_at=timezone.now(), deferred_since=None)


@admin.register(Mail)
class MailAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """A record: mail can be sent again or deleted, not written or edited."""

    fields = ["subject", "to", "state", "attempts", "error", "created_at", "sent_at", "message_id", "body"]
    list_display = ["subject", "to", "state", "attempts", "error", "created_at"]
    list_filter = ["state", "is_for_webhook"]
    list_select_related = ["webhook"]
    search_fields = ["recipient", "subject", "webhook__name"]
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER
    actions = ["resend"]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Mail | None = None) -> bool:
        return False

    def has_resend_permission(self, request: HttpRequest) -> bool:
        return super().has_change_permission(request)

    def body(self, mail: Mail) -> str:
        return format_html('<a href="{}">Read it</a>', reverse("mail", args=[mail.pk]))

    @admin.action(description="Send again", permissions=["resend"])
    def resend(self, request: HttpRequest, mails: QuerySet[Mail]) -> None:
        now = timezone.now()
        reasons = {mail.pk: outbox.reason_not_to_resend(mail, now) for mail in mails.defer("content")}
        for reason, count in Counter(filter(None, reasons.values())).items():
            self.message_user(request, f"Did not send {wording.count(count, 'mail')} again. {reason}", messages.WARNING)
        allowed = (pk for pk, reason in reasons.items() if not reason)
        if count := sum(outbox.resend(Mail.objects.filter(pk__in=batch), now) for batch in batched(allowed)):
            self.message_user(request, f"Put {wording.count(count, 'mail')} back in the queue.")
