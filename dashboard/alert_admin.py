"""The admin pages of alerts."""

from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.admin.widgets import AdminSplitDateTime
from django.core.validators import URLValidator
from django.db.models import DateTimeField, QuerySet
from django.http import HttpRequest
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html

from backfills import wording
from backfills.alerts import outbox
from backfills.alerts.recipients import Recipient, allow_again
from backfills.models import Mail, Silence, Subscription, Webhook
from dashboard.views.alerts import ScopeForm

SCOPE = ["deployment", "dag_pattern", "kinds"]


class ScopeAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    form = ScopeForm
    list_select_related = ["deployment"]

    @admin.display(description="alerts")
    def scope(self, row: Subscription | Webhook | Silence) -> str:
        return row.scope_text


@admin.action(description="Send a test", permissions=["change"])
def send_test(page: ScopeAdmin, request: HttpRequest, rows: QuerySet[Subscription] | QuerySet[Webhook]) -> None:
    chosen = {row.recipient: row if isinstance(row, Webhook) else None for row in rows if row.recipient}
    for key, webhook in chosen.items():
        outbox.queue_test(Recipient(key, webhook), user=request.user.get_username(), now=timezone.now())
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
        obj.address = obj.address.lower()
        obj.save()
        allow_again(obj.recipient)


class LabelledDateTime(AdminSplitDateTime):
    """Django's has no label for either of its boxes."""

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
        obj.save()


class WebhookForm(ScopeForm):
    new_url = forms.CharField(
        label="URL",
        validators=[URLValidator(["http", "https"])],
        widget=forms.PasswordInput({"autocomplete": "new-password", "class": "vTextField"}),
        help_text="Stored encrypted and never shown again. When editing, leave it blank to keep the stored one.",
    )

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.fields["new_url"].required = self.instance.pk is None


@admin.register(Webhook)
class WebhookAdmin(ScopeAdmin):
    form = WebhookForm
    fields = ["name", "new_url", "least_severity", *SCOPE]
    list_display = ["name", "least_severity", "scope", "created_at"]
    search_fields = ["name"]
    actions = [send_test]

    def save_model(self, request: HttpRequest, obj: Webhook, form: Any, change: bool) -> None:
        if url := form.cleaned_data["new_url"]:
            obj.url = url
        obj.save()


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
        count = outbox.resend(mails, timezone.now())
        self.message_user(request, f"Put {wording.count(count, 'mail')} back in the queue.")
