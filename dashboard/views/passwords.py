"""Django's password views, in our pages."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from axes.utils import reset as unlock
from django.conf import settings
from django.contrib.auth import forms, views
from django.contrib.auth.models import User
from django.contrib.messages.views import SuccessMessageMixin
from django.core.cache import cache
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import render
from django.urls import reverse_lazy

SECONDS_BETWEEN_RESET_MAILS = 300


class Change(SuccessMessageMixin, views.PasswordChangeView):  # type: ignore[type-arg]
    template_name = "account/password.html"
    extra_context = {"heading": "Change your password"}
    success_url = reverse_lazy("account")
    success_message = "Changed your password. Your other browsers are signed out."


class ResetForm(forms.PasswordResetForm):
    def get_users(self, email: str) -> Iterator[User]:
        """Anyone may send this form, so it must not be a way to flood an inbox."""
        for user in super().get_users(email):
            if cache.add(f"password-reset-{user.pk}", True, SECONDS_BETWEEN_RESET_MAILS):
                yield user


class Reset(views.PasswordResetView):
    """The link goes straight to the mail server. In the outbox, others could read it."""

    form_class = ResetForm
    template_name = "account/reset.html"
    subject_template_name = "account/reset_subject.txt"
    email_template_name = "account/reset_mail.txt"

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        public = urlsplit(settings.BACKFILLWATCH_URL)
        # Where any Host header is accepted, a stranger could choose the site that the link names.
        if not settings.EMAIL_HOST or (not public.netloc and "*" in settings.ALLOWED_HOSTS):
            return render(request, "account/no_reset.html")
        if public.netloc:
            self.extra_email_context = {"protocol": public.scheme, "domain": public.netloc}
        return super().dispatch(request, *args, **kwargs)


class ResetSent(views.PasswordResetDoneView):
    template_name = "account/reset_sent.html"


class ResetConfirm(SuccessMessageMixin, views.PasswordResetConfirmView):  # type: ignore[type-arg]
    template_name = "account/password.html"
    extra_context = {"heading": "Choose a new password"}
    success_url = reverse_lazy("login")
    success_message = "Your password is set. Sign in with it."

    def form_valid(self, form: Any) -> HttpResponse:
        unlock(username=form.user.get_username())
        return super().form_valid(form)
