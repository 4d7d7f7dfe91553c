"""Django's password views, in our pages."""

import logging
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.contrib.auth import forms, views
from django.contrib.auth.models import User
from django.contrib.messages.views import SuccessMessageMixin
from django.core.cache import cache
from django.core.mail import EmailMessage
from django.core.mail.backends.base import BaseEmailBackend
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render
from django.template.loader import render_to_string
from django.urls import reverse_lazy
from django.utils import timezone

from backfills.alerts import outbox
from backfills.errors import PlainError
from dashboard.auth.throttling import client_address
from scheduler.loops.notify.channels.email import mail_server, send

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_RESET_MAILS = 300
# Each request logs in to the mail server, whatever address it names.
MOST_RESETS_OF_A_CLIENT = 10


class Change(SuccessMessageMixin, views.PasswordChangeView):  # type: ignore[type-arg]
    template_name = "account/password.html"
    extra_context = {"heading": "Change your password"}
    success_url = reverse_lazy("account")
    success_message = "Changed your password. Your other browsers are signed out."


class ResetForm(forms.PasswordResetForm):
    connection: BaseEmailBackend

    def get_users(self, email: str) -> Iterator[User]:
        """The users of that address who have not just been sent a link.

        Anyone may send this form, so it must not be a way to flood an inbox.
        """
        for user in super().get_users(email):
            if cache.add(_rest_key(user), True, SECONDS_BETWEEN_RESET_MAILS):
                yield user

    def save(self, *args: Any, **options: Any) -> None:
        """Mail the links. A server that cannot be used raises PlainError, whether or not the address has a user."""
        try:
            with mail_server() as self.connection:
                super().save(*args, **options)
        except PlainError as error:
            for user in super().get_users(self.cleaned_data["email"]):
                _note_failure(user, str(error))
            raise

    def send_mail(
        self,
        subject_template_name: str,
        email_template_name: str,
        context: dict[str, Any],
        from_email: str | None,
        to_email: str,
        html_email_template_name: str | None = None,
    ) -> None:
        """Mail one link.

        Only admins learn that this one mail failed: it would tell a stranger that the address has a user.
        """
        subject = render_to_string(subject_template_name, context).strip()
        message = EmailMessage(subject, render_to_string(email_template_name, context), from_email, [to_email])
        try:
            send(self.connection, message)
        except (PlainError, ValueError) as error:  # The latter for an address that no header can hold.
            cache.delete(_rest_key(context["user"]))
            # A spam filter may quote the link that it dislikes.
            _note_failure(context["user"], str(error).replace(context["token"], "***"))
        else:
            outbox.note_mended(to_email.lower())


def _rest_key(user: User) -> str:
    return f"password-reset-{user.pk}"


def _note_failure(user: User, error: str) -> None:
    logger.warning("Could not mail a password reset for %s: %s", user.username, error)
    outbox.record_failed_reset(user, error, timezone.now())


class Reset(views.PasswordResetView):
    """Mails a link that resets a password.

    The link goes straight to the mail server. In the outbox, others could read it.
    """

    form_class = ResetForm
    template_name = "account/reset.html"
    subject_template_name = "account/reset_subject.txt"
    email_template_name = "account/reset_mail.txt"

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        if not settings.BACKFILLWATCH_LOCAL_SIGN_IN:
            return redirect("login")
        public = urlsplit(settings.BACKFILLWATCH_URL)
        # Where any Host header is accepted, a stranger could choose the site that the link names.
        if not settings.EMAIL_HOST or (not public.netloc and "*" in settings.ALLOWED_HOSTS):
            return render(request, "account/no_reset.html")
        if public.netloc:
            self.extra_email_context = {"protocol": public.scheme, "domain": public.netloc}
        return super().dispatch(request, *args, **kwargs)

    def form_valid(self, form: forms.PasswordResetForm) -> HttpResponse:
        key = f"password-resets-from-{client_address(self.request)}"
        if (asked := cache.get(key, 0)) >= MOST_RESETS_OF_A_CLIENT:
            form.add_error(None, "No link was sent: there were too many requests. Try again in five minutes.")
            return self.form_invalid(form)
        cache.set(key, asked + 1, SECONDS_BETWEEN_RESET_MAILS)
        try:
            return super().form_valid(form)
        except PlainError:
            form.add_error(None, "No link was sent: the mail server cannot be used. Try again later, or ask an admin.")
            return self.form_invalid(form)


class ResetSent(views.PasswordResetDoneView):
    template_name = "account/reset_sent.html"


class ResetConfirm(SuccessMessageMixin, views.PasswordResetConfirmView):  # type: ignore[type-arg]
    template_name = "account/password.html"
    extra_context = {"heading": "Choose a new password"}
    success_url = reverse_lazy("login")
    success_message = "Your password is set. Sign in with it."
