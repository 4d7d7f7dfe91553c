"""Words a report: as sections of sentences for the page and the mail, and as Markdown."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

from backfills import wording
from backfills.progress.outcomes import Outcome
from backfills.progress.report import Code, Found, OfTask, Report
from backfills.progress.time_spent import LABELS
from backfills.records import Origin

ASKED = "What was asked"
OTHER_DAGS = "Other DAGs"
MOST_LINES = 15
MOST_LINES_IN_A_SUMMARY = 5
# An underscore within a word is plain text, and task ids are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])|^[-+#=]|(?<=^\d)[.)]")


class Section(NamedTuple):
    heading: str
    lines: list[str]


def counts(report: Report) -> str:
    return counts_of(report.counts)


def counts_of(numbers: Mapping[str, int]) -> str:
    return ", ".join(f"{n:,} {outcome.label}" for outcome in Outcome if (n := numbers.get(outcome))) or "no runs"


def sections(report: Report) -> list[Section]:
    """Those that have something to say. A long one is cut, and says by how much."""
    found = (
        (ASKED, [*_asked(report)]),
        (OTHER_DAGS, [f"This is one DAG of chain {report.chain}, which has a report of its own."] * bool(report.chain)),
        ("What ran", [*_ran(report)]),
        ("What failed", _failed(report)),
        ("What was retried", [_failure(each, "failed at first") for each in report.retried]),
        ("What was skipped or set aside", _skipped(report)),
        ("Findings", [_finding(each) for each in report.findings] or ["None."]),
        ("What people did", [*_done(report)]),
        ("Time taken", [*_time(report)]),
        ("What is not known", report.unknown),
    )
    return [Section(heading, _cut(lines, MOST_LINES)) for heading, lines in found if lines]


def summary(report: Report) -> list[str]:
    """The few lines that the ending mail carries."""
    undone = [each.summary + "." for each in report.findings if each.kind == "nothing_ran" and each.state == "open"]
    retried = {ordinal for each in report.retried for ordinal in each.ordinals}
    return [
        *_why(report),
        *_cut(_failed_tasks(report), MOST_LINES_IN_A_SUMMARY),
        *undone,
        *[f"Tasks were retried on {wording.count(len(retried), 'date')}."] * bool(retried),
        *map(_code, report.code[:MOST_LINES_IN_A_SUMMARY]),
        *report.unknown,
    ]


def markdown(report: Report) -> str:
    return markdown_of(f"Backfill {report.name}: {report.verdict}", counts(report), sections(report))


def markdown_of(title: str, runs: str, parts: Sequence[Section]) -> str:
    lines = [f"# {_plain(title)}", "", f"Runs: {runs}."]
    for section in parts:
        lines += ["", f"## {_plain(section.heading)}", "", *(f"- {_plain(line)}" for line in section.lines)]
    return "\n".join(lines) + "\n"


def _plain(text: str) -> str:
    """Text that stays text in Markdown."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def _cut(lines: Sequence[str], most: int) -> list[str]:
    return [*lines[:most], *[f"And {len(lines) - most:,} more."] * (len(lines) > most)]


def _why(report: Report) -> list[str]:
    return [f"Reason given: {report.asked.why}"] * bool(report.asked.why)


def _followed(report: Report) -> Iterator[str]:
    asked = report.asked
    yield f"A {report.origin.label.lower()} of {report.dag_id} in {report.deployment}, for {asked.dates}."
    if report.origin == Origin.CATCHUP:
        yield f"Airflow's scheduler began it at {wording.moment(asked.at)}, because the DAG was behind its schedule."
        return
    yield f"Cleared in Airflow at {wording.moment(asked.at)} by {asked.by or 'someone whom Airflow does not name'}."
    if asked.tasks:
        yield f"Only these tasks were cleared: {wording.names(asked.tasks, MOST_LINES)}."


def _asked(report: Report) -> Iterator[str]:
    if report.origin in (Origin.CATCHUP, Origin.CLEAR):
        yield from _followed(report)
        return
    asked, kind = report.asked, "An ordered" if report.is_ordered else "A native"
    yield f"{kind} backfill of {report.dag_id} in {report.deployment}, for {asked.dates}."
    yield f"Requested at {wording.moment(asked.at)} by {asked.by or 'someone whom Airflow does not name'}."
    yield from _why(report) or ["No reason was recorded."]
    order = "newest first" if asked.is_reversed else "oldest first"
    yield f"It runs {order}, at most {asked.max_active_runs} at a time, with reprocess {asked.reprocess}."
    yield from asked.pace
    if asked.tasks:
        spared = wording.names([each.task_id for each in report.spared_tasks], MOST_LINES)
        but = f" Of those, {spared} was left out wherever it had succeeded, as “never re-run”." * bool(spared)
        yield f"Only these tasks were chosen: {wording.names(asked.tasks, MOST_LINES)}.{but}"
    if asked.overruled:
        yield f"“Never re-run” was overruled for {wording.names(asked.overruled, MOST_LINES)}."
    if asked.conf_keys:
        yield f"Its conf sets {wording.names(asked.conf_keys, MOST_LINES)}."


def _ran(report: Report) -> Iterator[str]:
    by_dates: dict[int, list[str]] = {}
    for task in report.tasks:
        by_dates.setdefault(task.succeeded, []).append(task.task_id)
    yield from map(_code, report.code)
    for dates, task_ids in sorted(by_dates.items(), reverse=True):
        yield f"Succeeded on {wording.count(dates, 'date') if dates else 'no date'}: {wording.names(task_ids, 8)}."


def _code(code: Code) -> str:
    name = "DAG version" if code.kind == "dag_version" else "Bundle version"
    span = f"between {code.first} and {code.last}" if code.runs > 1 else code.first
    return f"{name} {code.version}: {wording.count(code.runs, 'run')}, {span}."


def _failed(report: Report) -> list[str]:
    explained = {ordinal for each in report.failed for ordinal in each.ordinals}
    runs = [each for each in report.other_runs if each.what == Outcome.FAILED.label]
    is_plain = len(report.failed) == 1 and all(set(each.ordinals) <= explained for each in runs)
    return [*(f"Failed: {each.dates}." for each in runs if not is_plain), *_failed_tasks(report)]


def _failed_tasks(report: Report) -> list[str]:
    return [
        *(_failure(each, "failed") for each in report.failed),
        *(_failure(each, "ended green, but failed") for each in report.hidden_failures),
    ]


def _failure(group: OfTask, verb: str) -> str:
    return f"{group.dates} {verb} in task {group.task_id}{f': {group.error}' if group.error else '.'}"


def _skipped(report: Report) -> list[str]:
    by_dates: dict[str, list[str]] = {}
    for each in report.skipped_tasks:
        by_dates.setdefault(each.dates, []).append(each.task_id)
    return [
        *(
            f"{each.what.capitalize()}: {each.dates}."
            for each in report.other_runs
            if each.what != Outcome.FAILED.label
        ),
        *(f"Task {wording.names(task_ids, 8)} was skipped on {dates}." for dates, task_ids in by_dates.items()),
        *(f"Task {each.task_id} was left out on {each.dates}, as “never re-run”." for each in report.spared_tasks),
    ]


def _finding(found: Found) -> str:
    by, at = f" by {found.settled_by}" * bool(found.settled_by), found.settled_at
    outcome = f"{found.state.capitalize()}{by} at {wording.moment(at)}" if at else "Still open"
    return f"{found.summary} ({found.severity}, finding {found.id}). {outcome}."


def _done(report: Report) -> Iterator[str]:
    for action in report.actions:
        yield f"{action.what} by {action.by} at {wording.moment(action.at)} ({action.state}). {action.message}".strip()
    for note in report.notes:
        yield f"Note on task {note.task_id} of {note.date}: {note.text}"


def _time(report: Report) -> Iterator[str]:
    time = report.time
    if time.ended_at and time.seconds is not None:
        yield f"It ended at {wording.moment(time.ended_at)}, {_took(time.seconds)} after it was requested."
    else:
        yield "It has not ended, so this report is not final."
    if spent := [f"{_took(seconds)} {LABELS[name]}" for name, seconds in time.task_seconds.items() if seconds >= 1]:
        yield f"Summed over its tasks: {', '.join(spent)}."
    if slowest := [f"{each.task_id} ({_took(each.mean_seconds)} a date)" for each in time.slowest]:
        yield f"Slowest: {', '.join(slowest)}."
    for word, odd in (("longer", time.far_longer), ("shorter", time.far_shorter)):
        if odd:
            yield f"Far {word} than the usual {_took(time.usual_run_seconds or 0)}: {odd.dates}."


def _took(seconds: float) -> str:
    return wording.duration(timedelta(seconds=seconds))
