"""How a backfill or a chain stands, in sentences, for a script that waits for it."""

from datetime import datetime

from django.http import HttpRequest
from django.urls import reverse
from ninja import Field, Router, Schema

from backfills.linking import chain_report
from backfills.models import Backfill, Chain
from backfills.pacing import trials
from backfills.progress import at_work, report_text
from backfills.progress.report import report_of
from backfills.progress.status import Status
from backfills.progress.verdict import Verdict, members_of, shown_members_of, standing_of
from dashboard.api.common import one, one_backfill, reads
from dashboard.presenters.progress import Progress

router = Router()


class ProgressOut(Schema):
    id: int
    name: str
    deployment: str
    chain: int | None = Field(description="The chain that it is, or is part of.")
    path: str = Field(description="Of its page.")
    status: Status
    headline: str
    total: int
    remaining: int
    counts: dict[str, int]
    likely_end: datetime | None
    verdict: Verdict = Field(
        description="`right` only if it has succeeded, all its work was done, and no warning or critical finding "
        "is open and unacknowledged."
    )
    is_final: bool = Field(description="False while it runs, or while its tasks or logs are being read.")
    lines: list[str] = Field(description="What it waits for or, once it has stopped, the summary of its report.")
    pace: list[str]
    trial: list[str]
    at_work: list[str] = Field(description="With `at_work`, the runs that stopping it now would kill.")


class ReportText(Schema):
    markdown: str


def _progress(target: Backfill | Chain, *, lists_runs: bool) -> ProgressOut:
    members, shown = members_of(target), shown_members_of(target)
    chain: int | None
    if isinstance(target, Chain):
        page, chain, root, likely_end = "chain", target.pk, target.root, target.likely_end
    else:
        forecast = Progress.of(target).forecast
        page, chain, root, likely_end = "backfill", target.chain_id, target, forecast.likely if forecast else None
    return ProgressOut(
        id=target.pk,
        name=str(target),
        deployment=target.deployment.name,
        chain=chain,
        path=reverse(page, args=[target.pk]),
        status=Status(target.status),
        headline=f"{target.status_label} ({report_text.counts_of(target.counts)})",
        total=sum(each.total for each in members),
        remaining=sum(each.remaining for each in members),
        counts=target.counts,
        likely_end=likely_end if target.is_active else None,
        pace=list(target.pace.sentences()),
        trial=trials.lines(root) if root in shown and trials.awaits_consent(root) else [],
        at_work=[line for each in shown for line in at_work.lines(each)] if lists_runs else [],
        **standing_of(target)._asdict(),
    )


@router.get("/backfills/{int:id}/progress", response=reads(ProgressOut), tags=["backfills"], summary="Get its verdict")
def progress(request: HttpRequest, id: int, at_work: bool = False) -> ProgressOut:
    return _progress(one_backfill(id), lists_runs=at_work)


@router.get("/chains/{int:id}/progress", response=reads(ProgressOut), tags=["chains"], summary="Get its verdict")
def chain_progress(request: HttpRequest, id: int, at_work: bool = False) -> ProgressOut:
    return _progress(one(Chain.objects.all(), pk=id), lists_runs=at_work)


@router.get(
    "/backfills/{int:id}/report/text",
    response=reads(ReportText),
    tags=["backfills"],
    url_name="report_text",
    summary="Get its report as Markdown",
)
def backfill_report_text(request: HttpRequest, id: int) -> ReportText:
    return ReportText(markdown=report_text.markdown(report_of(one_backfill(id))))


@router.get(
    "/chains/{int:id}/report/text", response=reads(ReportText), tags=["chains"], summary="Get its report as Markdown"
)
def chain_report_text(request: HttpRequest, id: int) -> ReportText:
    return ReportText(markdown=chain_report.report_on(one(Chain.objects.all(), pk=id)).markdown())
