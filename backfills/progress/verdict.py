"""Whether a backfill or a chain is still at work, needs a person, or has ended well. `--wait` exits by this."""

from enum import StrEnum
from typing import NamedTuple

from django.db.models import Max

from backfills.detectors.fault import Kind, Severity
from backfills.linking import chain_report
from backfills.models import Action, Backfill, Chain, Finding
from backfills.models.action import ActionState
from backfills.pacing import trials
from backfills.progress import failures, report_text
from backfills.progress.reasons import Wait
from backfills.progress.report import report_of
from backfills.progress.status import Status

_HALTED = (Status.PAUSED, Status.STOPPED, Status.STRANDED)


class Verdict(StrEnum):
    RUNNING = "running"
    RIGHT = "right"
    CHECK = "check"
    NEEDS_PERSON = "needs_person"


class Standing(NamedTuple):
    verdict: Verdict
    lines: list[str]
    """What it waits for or, once it has stopped, the summary of its report."""
    is_final: bool = False
    """Its tasks and the logs of its failures have been read, so the verdict and the lines will stand."""


def members_of(target: Backfill | Chain) -> list[Backfill]:
    return target.members if isinstance(target, Chain) else [target]


def shown_members_of(target: Backfill | Chain) -> list[Backfill]:
    """Those that the reader may see. Whoever has got hold of a single backfill may see it."""
    return target.shown_members if isinstance(target, Chain) else [target]


def standing_of(target: Backfill | Chain) -> Standing:
    members, shown = members_of(target), shown_members_of(target)
    actions = Action.objects.filter(backfill__in=members)
    if asking := actions.filter(state=ActionState.ASKING).first():
        return Standing(Verdict.NEEDS_PERSON, [f"Action {asking.pk} asks: {asking.message}"], True)
    waits = [_with_remedy(each.wait) for each in shown if each.is_active and each.wait]
    if actions.filter(finished_at=None).exists() or not all(map(_is_up_to_date, members)):
        return Standing(Verdict.RUNNING, [*filter(None, [target.deployment.error]), *waits])

    # Before all that they bear on, or a read that ends meanwhile would make lines that it has outdated final.
    was_being_read, are_tasks_read = any(map(failures.is_being_read, members)), target.are_tasks_read
    findings = Finding.objects.filter(backfill__in=members).needing_attention().exclude(severity=Severity.INFO)
    is_active = target.is_active or any(each.is_active for each in members)
    is_halted = target.status in _HALTED and any(each.status in _HALTED for each in members)
    if is_active and not (is_halted or any(map(trials.awaits_consent, members)) or findings.filter(kind=Kind.BLOCKED)):
        return Standing(Verdict.RUNNING, waits)

    lines = [*waits, *(line for each in shown for line in _summary(each, is_named=len(members) > 1))]
    untold = findings.filter(backfill__in=shown).exclude(kind=Kind.BLOCKED)  # The wait has said that one.
    lines += [f"Finding {each.pk}: {each.summary}." for each in untold.worst_first()[:10]]
    if isinstance(target, Chain):
        lines += [*chain_report.hidden_lines(target.hidden_dags), *chain_report.held_lines(target)]
        lines += chain_report.triggered_lines(target)
    is_final = not (sum(map(failures.is_being_read, members)) or was_being_read)  # A report asks for logs.
    if is_active:
        return Standing(Verdict.NEEDS_PERSON, lines, is_final)
    is_right = target.status == Status.SUCCESS and are_tasks_read and not (target.has_undone_work or findings)
    return Standing(Verdict.RIGHT if is_right else Verdict.CHECK, lines, is_final)


def _with_remedy(wait: Wait) -> str:
    return f"{wait.sentence} {wait.remedy}".strip() if wait.is_blocked else wait.sentence


def _is_up_to_date(backfill: Backfill) -> bool:
    """Just after a retry or a resume, the mirror still shows how it stood before."""
    if backfill.is_ordered or backfill.removed_at:
        return True
    acted_at, mirrored_at = backfill.actions.aggregate(at=Max("finished_at"))["at"], backfill.deployment.mirrored_at
    return not (backfill.read_due or backfill.sum_due or (acted_at and mirrored_at and mirrored_at < acted_at))


def _summary(backfill: Backfill, *, is_named: bool) -> list[str]:
    report = report_of(backfill)
    lines = [*filter(None, [backfill.halt_reason]), *report_text.summary(report)]
    lines += trials.lines(backfill) if trials.awaits_consent(backfill) else []
    head = f"{report.name}: {report.verdict} ({report_text.counts(report)})."
    return [head, *(f"  {line}" for line in lines)] if is_named else lines
