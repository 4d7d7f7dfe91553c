from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods

from backfills import repairs
from backfills.errors import PlainError
from backfills.models import Finding
from scheduler.loops.act import repair_preview


@require_http_methods(["GET", "HEAD", "POST"])
def repair(request: HttpRequest, pk: int) -> HttpResponse:
    finding = get_object_or_404(Finding.objects.select_related("dag", "backfill", "deployment"), pk=pk)
    if request.method == "POST":
        try:
            return redirect("action", repairs.request_repair(finding, user=request.user.get_username()).pk)
        except PlainError as error:
            messages.error(request, str(error))
    return render(request, "repair.html", {"finding": finding, "repair": repair_preview.preview(finding)})
