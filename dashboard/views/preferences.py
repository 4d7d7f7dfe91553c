from datetime import timedelta
from urllib.parse import quote

from django import forms
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import render
from django.utils import timezone
from django.views.decorators.http import require_http_methods

from backfills.planning.dates import zone_names
from dashboard.config.middleware import ZONE_COOKIE
from dashboard.views.requests import own_url

THEME_COOKIE = "backfillwatch_theme"


class PreferencesForm(forms.Form):
    zone = forms.ChoiceField(
        label="Time zone",
        choices=lambda: [(name, name) for name in sorted(zone_names())],
        help_text="Hover over any time to see it in UTC.",
    )
    theme = forms.ChoiceField(choices=[("system", "As my system"), ("light", "Light"), ("dark", "Dark")])


@require_http_methods(["GET", "HEAD", "POST"])
def preferences(request: HttpRequest) -> HttpResponse:
    initial = {"zone": timezone.get_current_timezone_name(), "theme": request.COOKIES.get(THEME_COOKIE)}
    form = PreferencesForm(request.POST or None, initial=initial)
    if not form.is_valid():
        return render(request, "preferences.html", {"form": form})
    response = HttpResponseRedirect(own_url(request, request.GET.get("next", "")))
    for cookie, field in ((ZONE_COOKIE, "zone"), (THEME_COOKIE, "theme")):
        value = quote(form.cleaned_data[field], safe="")
        response.set_cookie(cookie, value, max_age=timedelta(days=365), samesite="Lax", httponly=True)
    return response
