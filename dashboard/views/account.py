"""A user's own address and API tokens."""

from datetime import timedelta
from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.cache import never_cache
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_http_methods, require_POST

from backfills.models import Deployment
from dashboard.models import ApiToken
from dashboard.roles import granted_role, user_of
from dashboard.views.requests import one_at_a_time


class AddressForm(forms.Form):
    email = forms.EmailField(label="Email address", required=False, max_length=254)
    # A reset link goes to this address, so changing it is as good as changing the password.
    password = forms.CharField(
        label="Your password", strip=False, widget=forms.PasswordInput({"autocomplete": "current-password"})
    )

    def __init__(self, user: User, data: Any = None) -> None:
        super().__init__(data, initial={"email": user.email})
        self.user = user

    def clean_password(self) -> None:
        if not self.user.check_password(self.cleaned_data["password"]):
            raise forms.ValidationError("That is not your password.")


class TokenForm(forms.Form):
    name = forms.CharField(label="What will use it", max_length=100)
    days = forms.IntegerField(
        label="Expires after, in days", required=False, min_value=1, max_value=3650, help_text="Blank: never."
    )
    role = forms.ChoiceField(
        label="At most",
        required=False,
        choices=[("", "My own role"), ("operator", "Operator"), ("viewer", "Viewer: only reads")],
    )
    deployment = forms.ChoiceField(label="Only in", required=False)
    dag_pattern = forms.RegexField(
        r"^[\w.*?-]*$",
        label="Only these DAGs",
        required=False,
        strip=True,
        max_length=250,
        help_text="Such as orders_*. Blank: all of yours.",
        error_messages={"invalid": "Give one DAG id, in which * stands for any text."},
    )

    def __init__(self, *args: Any, user: object = None, **options: Any) -> None:
        super().__init__(*args, **options)
        names = Deployment.objects.visible_to(user).values_list("name", flat=True)
        field = self.fields["deployment"]
        assert isinstance(field, forms.ChoiceField)
        field.choices = [("", "Any deployment"), *((name, name) for name in names)]

    def issue(self, user: User) -> str:
        """Makes the token, and returns its secret."""
        limits = dict(self.cleaned_data)
        days = limits.pop("days")
        return ApiToken.issue(user, **limits, expires_at=timezone.now() + timedelta(days=days) if days else None)[1]


@sensitive_post_parameters()
@require_http_methods(["GET", "HEAD", "POST"])
def account(request: HttpRequest) -> HttpResponse:
    user = user_of(request)
    form = AddressForm(user, request.POST if request.method == "POST" else None)
    if not form.is_valid():
        return _page(request, address_form=form)
    user.email = form.cleaned_data["email"]
    user.save(update_fields=["email"])
    messages.success(request, "Saved your address.")
    return redirect("account")


@never_cache
@require_POST
def new_token(request: HttpRequest) -> HttpResponse:
    form = TokenForm(request.POST, user=request.user)
    if not form.is_valid():
        return _page(request, token_form=form)
    user, name = user_of(request), form.cleaned_data["name"]
    with one_at_a_time(request):
        # A reload sends the form again, and must not make a second token.
        if user.api_tokens.filter(name=name, revoked_at=None).exists():
            form.add_error("name", "You have a token of that name already. If its secret is lost, revoke it first.")
            return _page(request, token_form=form)
        secret = form.issue(user)
    # No redirect: a message would carry the secret in a cookie.
    return _page(request, secret=secret)


@require_POST
def revoke_token(request: HttpRequest, pk: int) -> HttpResponse:
    token = get_object_or_404(ApiToken, pk=pk, user=user_of(request))
    ApiToken.objects.filter(pk=pk, revoked_at=None).update(revoked_at=timezone.now())
    messages.success(request, f"Revoked {token.name}.")
    return redirect("account")


def _page(request: HttpRequest, **given: Any) -> HttpResponse:
    user = user_of(request)
    context = {
        "role": granted_role(user),
        "address_form": AddressForm(user),
        "teams": user.teams.all(),
        "is_of_provider": hasattr(user, "identity"),
        "token_form": TokenForm(user=user),
        "tokens": user.api_tokens.filter(revoked_at=None).order_by("-pk"),
    }
    return render(request, "account/account.html", context | given)
