"""What each mail says, as plain data that becomes text, HTML, a webhook's payload or a page."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC
from typing import NamedTuple

from django.contrib.auth.models import User
from django.urls import reverse

from backfills import wording
from backfills.detectors.fault import Severity
from backfills.linking import chain_report
from backfills.models import Action, Alert, Backfill, Chain, Deployment, Finding
from backfills.models.action import ActionKind, ActionState
from backfills.pacing import trials
from backfills.progress import report_text, storms
from backfills.progress.outcomes import FAILURES
from backfills.progress.report import report_of
from backfills.progress.status import Status
from backfills.progress.storms import Storm
from backfills.records import Origin

MOST_ITEMS = 20
TRIAL_SUBJECT = "Test from backfillwatch"
_ACTION_NAMES: dict[str, str] = {
    ActionKind.LAUNCH: "the launch",
    ActionKind.MARK_SUCCESS: "marking runs successful",
    ActionKind.PAUSE: "pausing",
    ActionKind.RESUME: "resuming",
    ActionKind.CANCEL: "cancelling",
    ActionKind.STOP: "stopping",
    ActionKind.RETRY: "the retry",
    ActionKind.REPAIR: "the repair",
}


@dataclass(frozen=True)
class Item:
    label: str
    tone: str
    """A severity, or "success"."""
    title: str
    place: str = ""
    evidence: list[str] = field(default_factory=list)
    advice: str = ""
    path: str = ""


@dataclass(frozen=True)
class Message:
    subject: str
    lead: str
    items: list[Item]
    path: str
    link_text: str
    thread: str = ""
    closing: str = ""


class _Entry(NamedTuple):
    """An item, and the alerts that it tells of. A storm has many."""

    item: Item
    alerts: list[Alert]


def opened(alerts: Sequence[Alert]) -> Message:
    if alerts[0].finding is None:
        return _unreadable(alerts[0])
    need = "needs" if len(alerts) == 1 else "need"
    return _findings(alerts, "", f"{wording.count(len(alerts), 'finding')} {need} attention.")


def reminder(alerts: Sequence[Alert]) -> Message:
    return _findings(alerts, "Reminder: ", "Still critical. Reminders stop when you acknowledge it in the dashboard.")


def recovered(alerts: Sequence[Alert]) -> Message:
    first = alerts[0]
    if first.finding is None:
        item = Item("Resolved", "success", f"{first.deployment.name} can be read again")
        return _about(first, item.title, "Its alerts are no longer held.", [item])
    entries = [_Entry(_resolved(entry), entry.alerts) for entry in _entries(alerts)]
    return _listing(entries, "Resolved: ", "This is no longer so.")


def _resolved(entry: _Entry) -> Item:
    last = max(alert.finding.resolved_at for alert in entry.alerts if alert.finding and alert.finding.resolved_at)
    path = f"{entry.item.path}&show=resolved" if entry.item.path else ""
    return Item("Resolved", "success", entry.item.title, evidence=[f"Resolved at {wording.moment(last)}."], path=path)


def ended(alert: Alert, backfill: Backfill) -> Message:
    item = _ending(alert, backfill)
    origin = f" ({backfill.origin.label.lower()})" * backfill.is_followed
    subject = f"{_name(alert)}{origin} ended: {item.label} ({item.title})"
    noun = backfill.origin.label.lower() if backfill.is_followed else "backfill"
    return _about(alert, subject, f"The {noun} has ended. Its page has the full report.", [item])


def tried(alert: Alert, backfill: Backfill) -> Message:
    results, *others = trials.lines(backfill)
    is_well = backfill.counts.keys().isdisjoint(FAILURES) and not backfill.caveat
    evidence = [*others, *report_text.summary(report_of(backfill))]
    advice = "Look at what they wrote. Then continue or cancel on the backfill's page."
    item = Item("Tried", "success" if is_well else "warning", results, evidence=evidence, advice=advice)
    return _about(alert, f"{_name(alert)} waits for your word: {results}", "Its first dates have run.", [item])


def chain_ended(alert: Alert, chain: Chain) -> Message:
    items = [
        replace(_ending(alert, each), place=each.dag.name, path=reverse("backfill", args=[each.pk]))
        for each in chain.shown_members[:MOST_ITEMS]
    ]
    size = f"{wording.count(sum(chain.counts.values()), 'run')} of {wording.count(len(chain.members), 'DAG')}"
    return Message(
        subject=_tagged(
            f"Chain {chain.pk} from {chain.root_name} ended: {chain.status_label} ({size})", alert.deployment
        ),
        lead="The chain has ended. Its page has the full report.",
        items=items,
        path=reverse("chain", args=[chain.pk]),
        link_text="Open the chain",
        thread=f"backfill {alert.backfill_id}",
        closing=" ".join([*chain_report.hidden_lines(chain.hidden_dags), *chain_report.triggered_lines(chain)]),
    )


def _ending(alert: Alert, backfill: Backfill) -> Item:
    report = report_of(backfill)
    counts = report_text.counts(report)
    evidence = [f"Dates: {wording.moment(backfill.from_date)} to {wording.moment(backfill.to_date)}."]
    if backfill.ended_at:
        took = wording.duration(backfill.ended_at - backfill.created_at)
        evidence.append(f"It ended at {wording.moment(backfill.ended_at)}, {took} after it {_beginning(backfill)}.")
    if failed := list(backfill.runs.filter(outcome__in=FAILURES).values_list("ordinal", flat=True)):
        evidence.append(f"Failed: {backfill.dates_of(failed)}.")
    evidence += report_text.summary(report)
    if waiting := backfill.findings.needing_attention().count():
        evidence.append(f"Not yet acknowledged: {wording.count(waiting, 'finding')}.")
    advice = "Look at the failed runs on the backfill's page, then retry them." if failed else ""
    if backfill.has_undone_work:
        advice = "Its runs are green, but their work was not all done. Its finding says what to do."
    tone = "success" if backfill.status == Status.SUCCESS and not backfill.caveat else alert.severity.value
    return Item(backfill.status_label, tone, counts, evidence=evidence, advice=advice)


def _beginning(backfill: Backfill) -> str:
    if backfill.origin == Origin.CLEAR:
        return f"was cleared by {backfill.creator or 'someone'}"
    return "began" if backfill.is_followed else "was requested"


def launch_stopped(action: Action) -> Message:
    """Say that an action of any kind has failed, was stopped, or needs an answer."""
    if action.plan_id:
        noun, place, verb, meanwhile = "launch", str(action.dag), "launched", "this DAG takes no other launch"
    else:
        noun, place, verb, meanwhile = "action", str(action.backfill or action.dag), "asked for", "it goes no further"
    label, advice = action.state_label, f"The {noun}'s page lists the steps that were done."
    if action.state == ActionState.ASKING:
        news, advice = "needs an answer", f"Answer on the {noun}'s page. Until then, {meanwhile}."
    elif person := action.typed_memory.stopped_by:
        news, label = f"was stopped by {person}", "Stopped"
    else:
        news = "failed"
    item = Item(label, "warning", action.message, advice=advice)
    what = _ACTION_NAMES.get(action.kind, f"“{action.kind_label}”")
    subject = _tagged(f"{place}: {what} {news}", action.deployment)
    lead = f"{action.created_by} {verb} it at {wording.moment(action.created_at)}."
    return Message(
        subject=subject, lead=lead, items=[item], path=reverse("action", args=[action.pk]), link_text=f"Open the {noun}"
    )


def trial(sender: str) -> Message:
    lead = f"{sender} asked for this test. Alerts reach you the same way."
    return Message(subject=TRIAL_SUBJECT, lead=lead, items=[], path=reverse("alerts"), link_text="Open My alerts")


def failed_reset(user: User) -> Message:
    lead = (
        f"Someone asked to reset the password of {user.username}, and the link could not be mailed. It is not stored. "
        "They can ask again once mail works, or you can set their password."
    )
    path = reverse("admin:auth_user_change", args=[user.pk])
    return Message(
        subject=f"Password reset for {user.username}",
        lead=lead,
        items=[],
        path=path,
        link_text="Open the user",
        thread=f"user {user.pk}",
    )


def _unreadable(alert: Alert) -> Message:
    deployment = alert.deployment
    evidence = [alert.detail]
    if deployment.mirrored_at:
        evidence.append(f"It was last read at {wording.moment(deployment.mirrored_at)}.")
    advice = "Check that Airflow's database is up, and that the stored connection is still right."
    item = Item("Critical", "critical", f"{deployment.name} cannot be read", evidence=evidence, advice=advice)
    return _about(alert, item.title, "Its other alerts are held until it can be read again.", [item])


def _findings(alerts: Sequence[Alert], prefix: str, lead: str) -> Message:
    newest_first = sorted(alerts, key=lambda alert: -alert.pk)
    return _listing(sorted(_entries(newest_first), key=lambda entry: -Severity(entry.item.tone).rank), prefix, lead)


def _entries(alerts: Sequence[Alert]) -> list[_Entry]:
    """The storms among these alerts, then the others in the order given."""
    alone = {alert.finding_id: alert for alert in alerts}
    found, _ = storms.sort_out(alert.finding.as_strike() for alert in alerts if alert.finding)
    entries = [_storm(storm, [alone.pop(strike.id) for strike in storm.strikes]) for storm in found]
    return entries + [_Entry(_item(alert.finding), [alert]) for alert in alone.values() if alert.finding]


def _item(finding: Finding) -> Item:
    # Its evidence is left to be loaded, for the few that are told in full.
    return Item(finding.severity.capitalize(), finding.severity, finding.summary, advice=finding.advice)


def _storm(storm: Storm, alerts: list[Alert]) -> _Entry:
    first, last = (f"{strike.at.astimezone(UTC):%H:%M}" for strike in (storm.first, storm.last))
    when = (
        f"at {last}"
        if storm.last.at.timestamp() // 60 == storm.first.at.timestamp() // 60
        else f"between {first} and {last}"
    )
    names = [name for name, _ in Counter(str(alert.dag) for alert in alerts).most_common()]
    item = Item(
        label=storm.severity.capitalize(),
        tone=storm.severity.value,
        title=f"{storm.what} {when} UTC",
        evidence=[
            f"The first was at {wording.moment(storm.first.at)}, and the last at {wording.moment(storm.last.at)}.",
            f"DAGs, those with most first: {wording.names(names)}.",
        ],
        advice="So many at once often have one cause. The dashboard lists each, and can acknowledge them together.",
        path=reverse("findings", query=storm.filters(alerts[0].deployment.name)),
    )
    return _Entry(item, alerts)


def _listing(entries: Sequence[_Entry], prefix: str, lead: str) -> Message:
    """Tells the first entries. Alerts of several places make a digest, which names each place."""
    shown, first = entries[:MOST_ITEMS], entries[0].alerts[0]
    left_out = sum(len(entry.alerts) for entry in entries[MOST_ITEMS:])
    closing = f"And {left_out:,} more in the dashboard." if left_out else ""
    more = sum(len(entry.alerts) for entry in entries[1:])
    headline = shown[0].item.title + (f" (and {more:,} more)" if more else "")
    items = [_with_evidence(entry) for entry in shown]
    if len({alert.place for entry in entries for alert in entry.alerts}) == 1:
        return _about(first, f"{prefix}{_name(first)}: {headline}", lead, items, closing)
    items = [
        replace(item, place="Storm")
        if len(alerts) > 1
        else replace(item, place=_name(alerts[0]), path=_path(alerts[0]))
        for item, (_, alerts) in zip(items, shown, strict=True)
    ]
    subject = f"{prefix}{headline}" if len(shown[0].alerts) > 1 else f"{prefix}{_name(first)}: {headline}"
    return Message(
        subject=_tagged(subject, first.deployment),
        lead=lead,
        items=items,
        path=reverse("findings", query={"deployment": first.deployment.name}),
        link_text="Open the findings",
        closing=closing,
    )


def _with_evidence(entry: _Entry) -> Item:
    finding = entry.alerts[0].finding
    return entry.item if entry.item.evidence or finding is None else replace(entry.item, evidence=finding.evidence)


def _about(alert: Alert, subject: str, lead: str, items: list[Item], closing: str = "") -> Message:
    if alert.backfill_id:
        noun, thread = "backfill", f"backfill {alert.backfill_id}"
    elif alert.dag_id:
        noun, thread = "DAG", f"DAG {alert.dag_id}"
    else:
        noun, thread = "deployments", f"deployment {alert.deployment_id}"
    subject = _tagged(subject, alert.deployment) if alert.dag_id else subject
    return Message(
        subject=subject,
        lead=lead,
        items=items,
        path=_path(alert),
        link_text=f"Open the {noun}",
        thread=thread,
        closing=closing,
    )


def _tagged(subject: str, deployment: Deployment) -> str:
    return f"[{deployment.name}] {subject}"


def _name(alert: Alert) -> str:
    return f"{alert.dag} {alert.backfill.number}" if alert.backfill else str(alert.dag)


def _path(alert: Alert) -> str:
    if alert.backfill_id:
        return reverse("backfill", args=[alert.backfill_id])
    return reverse("dag", args=[alert.dag_id]) if alert.dag_id else reverse("deployments")
