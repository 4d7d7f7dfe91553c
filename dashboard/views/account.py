"""A user's own address and API tokens."""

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

from dashboard.models import ApiToken
from dashboard.roles import role_of, user_of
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
    form = TokenForm(request.POST)
    if not form.is_valid():
        return _page(request, token_form=form)
    user, name = user_of(request), form.cleaned_data["name"]
    with one_at_a_time(request):
        # A reload sends the form again, and must not make a second token.
        if user.api_tokens.filter(name=name, revoked_at=None).exists():
            form.add_error("name", "You have a token of that name already. If its secret is lost, revoke it first.")
            return _page(request, token_form=form)
        _, secret = ApiToken.issue(user, name)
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
        "role": role_of(user),
        "address_form": AddressForm(user),
        "token_form": TokenForm(),
        "tokens": user.api_tokens.filter(revoked_at=None).order_by("-pk"),
    }
    return render(request, "account/account.html", context | given)
