"""Green runs skipped work that the DAG's ordinary runs do (apache/airflow#11819, #62118)."""

from math import comb

from backfills import wording
from backfills.detectors.facts import UndoneFacts
from backfills.detectors.fault import Fault, Kind, Severity
from backfills.detectors.work import Work
from backfills.progress.task_states import SUCCEEDED, TaskState

MOST_EVIDENCE_LINES = 5
# A task that ordinary runs do less often than this is one arm of a branch.
USUAL_SHARE = 0.9
SHORTEST_STRETCH = 3
# A difference that a branch behaving as usual would show more often than this is no finding.
# It must be clearer where ordinary runs do skip the task now and then.
HIGHEST_CHANCE, HIGHEST_CHANCE_IF_EVER_SKIPPED = 0.05, 0.01

AFTER_LATEST_ONLY = (
    "If those dates need that work, run them with an ordered backfill after deleting their runs, since "
    "LatestOnlyOperator lets only manual runs through. If the work is for the latest date alone, acknowledge this."
)
AFTER_A_BRANCH = (
    "Look at the branch, short circuit or sensor before those tasks: it may depend on today's date, or on data that is "
    "gone. Mend it and run those dates again. If skipping them is right, acknowledge this."
)


def detect(work: Work, on_record: Fault | None = None) -> Fault | None:
    pending, gates = work.being_run_again(on_record), _closed_gates(work)
    skipped: dict[str, list[int]] = {}
    evidence = []
    for gate, closed in gates.items():
        evidence.append(f"LatestOnlyOperator {gate} skips what follows it, on every date but the latest.")
        for task_id in filter(lambda each: not _is_rare(work, each), work.graph.descendants([gate])):
            if ordinals := closed.intersection(work.matrix.ordinals(task_id, TaskState.SKIPPED)):
                skipped[task_id] = sorted(ordinals.union(skipped.get(task_id, ())))
    is_gated = bool(skipped)
    for task_id in work.matrix.having(TaskState.SKIPPED):
        if task_id not in skipped and (ordinals := _against_habit(work, task_id)):
            skipped[task_id] = sorted(ordinals)
    if not skipped:
        return on_record if pending else None

    task_ids, green = work.graph.in_order(skipped), sorted(set().union(*skipped.values()))
    dates, which = work.dates_of(green), wording.names(task_ids, 3)
    for task_id in task_ids[:MOST_EVIDENCE_LINES]:
        ran, of = _habit(work, task_id)
        usually = f" It ran in {ran} of the DAG's last {wording.count(of, 'scheduled run')}." if of else ""
        evidence.append(f"Task {task_id} was skipped on {dates.of(skipped[task_id])}.{usually}")
    has_run = any(state in work.matrix.rows[task_id] for task_id in task_ids for state in SUCCEEDED)
    colour = f"{dates.briefly(green)} {'is' if len(green) == 1 else 'are'} green"
    return Fault(
        kind=Kind.NOTHING_RAN,
        severity=Severity.WARNING,
        summary=f"{colour}, but skipped {which}" if has_run else f"{colour}, but {which} ran on no date",
        evidence=evidence,
        advice=AFTER_LATEST_ONLY if is_gated else AFTER_A_BRANCH,
        facts=UndoneFacts(ordinals=sorted({*green, *pending}), task_ids=task_ids).to_stored(),
    )


def _closed_gates(work: Work) -> dict[str, set[int]]:
    """Each LatestOnlyOperator, with the green runs in which it let none of its next tasks through."""
    matrix, found = work.matrix, {}
    for shape in work.graph.shapes.values():
        if shape.is_latest_only:
            closed = set(matrix.ordinals(shape.task_id, *SUCCEEDED, of_runs=work.green))
            for child in shape.downstream:
                if not work.graph[child].is_teardown:  # Those are never skipped.
                    closed -= set(matrix.ordinals(child, *SUCCEEDED, TaskState.FAILED))
            if closed:
                found[shape.task_id] = closed
    return found


def _habit(work: Work, task_id: str) -> tuple[int, int]:
    """In how many ordinary runs a task did its work, and of how many."""
    ran = work.habits.ran.get(task_id, 0)
    return ran, ran + work.habits.skipped.get(task_id, 0)


def _is_rare(work: Work, task_id: str) -> bool:
    """Whether ordinary runs skip it too, while they do some other task that this backfill skipped."""
    return not _habit(work, task_id)[0] and any(map(work.habits.ran.get, work.matrix.having(TaskState.SKIPPED)))


def _against_habit(work: Work, task_id: str) -> set[int]:
    """Where a task was skipped, if that is far more often than ordinary runs skip it."""
    ran, ordinary = _habit(work, task_id)
    if not ran or ran < USUAL_SHARE * ordinary:
        return set()
    skipped = work.matrix.ordinals(task_id, TaskState.SKIPPED, of_runs=work.green)
    if not skipped:
        return set()
    # Judged so, the verdict does not change as more dates end: a stretch stands by itself, and a few skips do not.
    within = work.matrix.rows[task_id][skipped[0] : skipped[-1]]
    done = sum(map(within.count, SUCCEEDED)) if len(skipped) >= SHORTEST_STRETCH else max(work.size - len(skipped), 0)
    # Fisher's exact test: the chance that ordinary runs would get so few of all the skips, were they runs like these.
    skips, works = len(skipped) + ordinary - ran, done + ran
    ways = sum(comb(skips, few) * comb(works, ordinary - few) for few in range(ordinary - ran + 1))
    limit = HIGHEST_CHANCE if ran == ordinary else HIGHEST_CHANCE_IF_EVER_SKIPPED
    return set(skipped) if ways / comb(skips + works, ordinary) <= limit else set()
