"""How long a plan will take, by the tightest limit on its pace, and which limit that is."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

from backfills import wording
from backfills.planning.facts import DagFacts, TaskFacts
from backfills.progress.forecast import HANDOVER_SECONDS
from backfills.progress.wait_evidence import Pool
from backfills.records import SUCCESS, TaskRecord
from backfills.storage.stored_json import StoredJson

# Airflow's defaults, which neither its database nor, as a rule, its API will tell.
SCHEDULER_BATCH, PARALLELISM = 20, 32
# The range allows this much for what past runs cannot show, such as other load on Airflow.
MARGIN = 0.25
# An earlier backfill has met a limit that we cannot see if it was this much slower than the known ones explain.
UNEXPLAINED = 1.5


class Estimate(StoredJson):
    """In seconds of work. Waiting for a start or a window comes on top."""

    low: float = 0
    likely: float = 0
    high: float = 0
    run_seconds: float = 0
    task_hours: float | None = None
    limit: str = ""
    """A sentence on what sets its pace."""
    useful_cap: int = 0
    """A higher cap gains nothing."""
    at_once: int = 1
    other_caps: list[tuple[int, float]] = []

    @property
    def range_text(self) -> str:
        return " to ".join(dict.fromkeys(wording.duration(timedelta(seconds=each)) for each in (self.low, self.high)))

    @property
    def details(self) -> str:
        """Its task-hours, its limit, and what other caps would give."""
        hours, others = self.task_hours, self.other_caps
        work = (
            ""
            if hours is None
            else f"{hours:,.0f}"
            if hours >= 10
            else f"{hours:.2g}"
            if hours >= 0.01
            else "Under 0.01"
        )
        caps = ", ".join(f"{cap}: about {wording.duration(timedelta(seconds=seconds))}" for cap, seconds in others)
        return " ".join(filter(None, [work and f"{work} task-hours.", self.limit, caps and f"At a cap of {caps}."]))

    def scaled_to(self, seconds: float) -> "Estimate":
        factor = seconds / self.likely
        return self.model_copy(update={"low": self.low * factor, "likely": seconds, "high": self.high * factor})


class Cost(NamedTuple):
    """What one task takes in an average run."""

    span: float
    """From being queued to its end, and until the scheduler has seen that."""
    held: float
    """The same summed over its instances, which is how long they hold their slots."""
    work: float


class EarlierPace(NamedTuple):
    """An earlier backfill of the DAG's whole runs."""

    number: str
    cap: int
    seconds_per_run: float


class Limit(NamedTuple):
    seconds_per_run: float
    """Runs cannot follow each other faster than this."""
    text: str


@dataclass(frozen=True)
class Workload:
    """`dag` has only the tasks that are to run."""

    dag: DagFacts
    dates: int
    costs: Mapping[str, Cost]
    """Empty if no task's time is known."""
    run_seconds: Sequence[float]
    """How long past runs took as a whole."""
    pools: Mapping[str, Pool] = field(default_factory=dict)
    most_at_once: int | None = None
    """The share of the DAG's max_active_runs that an ordered backfill may take. None for a native one."""
    earlier: Sequence[EarlierPace] = ()
    yields: bool = False

    @property
    def served(self) -> int | None:
        return runs_served(self.dag.tasks, self.pools) if self.yields else None


def runs_served(tasks: Iterable[TaskFacts], pools: Mapping[str, Pool]) -> int | None:
    """How many runs the narrowest pool can serve. Tasks of more would queue there, ahead of production's."""
    sizes = [pools[task.pool].slots // max(task.pool_slots, 1) for task in tasks if task.pool in pools]
    return min((max(size, 1) for size in sizes if size >= 0), default=None)


def costs_of(runs: Sequence[Sequence[TaskRecord]]) -> dict[str, Cost]:
    """From the tasks of past runs. One that a branch skips in half of them costs half."""
    samples, met = defaultdict(list), Counter[str]()
    for tasks in runs:
        for task_id in {each.task_id for each in tasks if each.state in (SUCCESS, "skipped")}:
            met[task_id] += 1
            if done := [each for each in tasks if each.task_id == task_id and each.state == SUCCESS]:
                samples[task_id].append(_cost(done))
    found = {}
    for task_id, costs in samples.items():
        # On a past date, a sensor's wait is over before it begins.
        is_sensor = any(each.is_sensor for tasks in runs for each in tasks if each.task_id == task_id)
        usual, share = min if is_sensor else statistics.mean, len(costs) / met[task_id]
        found[task_id] = Cost(*(usual(values) * share for values in zip(*costs, strict=True)))
    return found


def _cost(records: Sequence[TaskRecord]) -> Cost:
    starts, ends = (
        [each.start_date for each in records if each.start_date],
        [each.end_date for each in records if each.end_date],
    )
    span = max((max(ends) - min(starts)).total_seconds(), 0) if starts and ends else 0
    instances, work = sum(each.instances for each in records), sum(each.seconds for each in records)
    lead = sum(each.queued_seconds for each in records) / instances + HANDOVER_SECONDS
    return Cost(span + lead, work + lead * instances, work)


def estimate_of(load: Workload, cap: int) -> Estimate | None:
    """None with no past run to go by."""
    if not (load.costs or load.run_seconds):
        return None
    run = _run_seconds(load)
    limits = list(_limits(load, run))
    limits += _seen(load, run, limits)
    tightest = max(limits)
    useful = min(math.ceil(run / tightest.seconds_per_run - 1e-9), load.dates)
    likely = _seconds(load, run, cap, tightest)
    limit = f"A cap above {max(useful, 1)} gains nothing: {tightest.text}." if useful < load.dates else ""
    margin = 1 + MARGIN + _spread(load)
    others = sorted({max(min(cap, useful) // 2, 1), min(cap * 2, useful), useful} - {cap, 0})
    work = sum(each.work for each in load.costs.values())
    return Estimate(
        low=likely / margin,
        likely=likely,
        high=likely * margin,
        run_seconds=run,
        task_hours=load.dates * work / 3600 if load.costs else None,
        limit=limit,
        useful_cap=max(useful, 1),
        at_once=max(min(cap, useful), 1),
        other_caps=[(each, _seconds(load, run, each, tightest)) for each in others],
    )


def _seconds(load: Workload, run: float, cap: int, tightest: Limit) -> float:
    at_once = min(cap, load.most_at_once or cap, load.served or cap)
    by_cap = math.ceil(load.dates / at_once) * run
    # The first runs take some time to get to the narrow place, and the last to leave it.
    longest = max((each.span for each in load.costs.values()), default=0)
    if tightest.seconds_per_run * at_once <= run + 1e-9:
        return by_cap
    return max(by_cap, load.dates * tightest.seconds_per_run + (run - longest if longest else run / 2))


def _run_seconds(load: Workload) -> float:
    """One run by itself: the longest path through its tasks. A past run's own length may include waits for others."""
    if not load.costs:
        return statistics.mean(load.run_seconds) + HANDOVER_SECONDS
    graph, reached = load.dag.graph, dict[str, float]()
    for task_id in graph.in_order({*graph.shapes, *load.costs}):
        own = load.costs[task_id].span if task_id in load.costs else 0
        reached[task_id] = own + max((reached.get(each, 0) for each in graph.parents(task_id)), default=0)
    within_its_limit = _held(load.costs.values()) / (load.dag.max_active_tasks or math.inf)
    return max(*reached.values(), within_its_limit) + HANDOVER_SECONDS


def _limits(load: Workload, run: float) -> Iterator[Limit]:
    dag, costs = load.dag, load.costs
    if load.most_at_once is not None:
        left = ", and one is left free for its schedule" * (load.most_at_once < dag.max_active_runs)
        yield Limit(run / load.most_at_once, f"the DAG's max_active_runs is {dag.max_active_runs}{left}")
        yield Limit(HANDOVER_SECONDS, "ordered dates start one at a time, each with a pass of the scheduler")
    if load.served:
        yield Limit(run / load.served, "to yield, it has no more runs in flight than its narrowest pool can serve")
    steps = 1 + max((len(dag.graph.ancestors([task_id]) & costs.keys()) for task_id in costs), default=0)
    passes = (min(steps, run / HANDOVER_SECONDS) + 1) * HANDOVER_SECONDS
    yield Limit(passes / SCHEDULER_BATCH, f"by default, a scheduler looks at {SCHEDULER_BATCH} runs in a pass")
    by_pool: dict[str, float] = defaultdict(float)
    for task in dag.tasks:
        # With no task's time known, the tasks share the run's evenly.
        held = costs[task.task_id].held if task.task_id in costs else 0 if costs else run / len(dag.tasks)
        by_pool[task.pool] += held * task.pool_slots
        if task.depends_on_past and held:
            yield Limit(costs[task.task_id].span if costs else run, f"task {task.task_id} has depends_on_past")
        if (most := dag.graph[task.task_id].most_per_dag) and held:
            yield Limit(held / most, f"task {task.task_id} has a max_active_tis_per_dag of {most}")
    for name, held in by_pool.items():
        if name in load.pools and (slots := load.pools[name].slots) > 0:
            yield Limit(held / slots, f"pool {name} has {wording.count(slots, 'slot')}")


def _seen(load: Workload, run: float, known: Sequence[Limit]) -> list[Limit]:
    """What earlier backfills show of the executor, or else its default."""
    held = _held(load.costs.values()) or run
    explained = max(known).seconds_per_run
    if load.earlier:
        best = min(load.earlier, key=lambda each: each.seconds_per_run)
        if best.seconds_per_run > UNEXPLAINED * max(explained, run / best.cap):
            tasks = wording.count(max(round(held / best.seconds_per_run), 1), "task")
            return [
                Limit(
                    best.seconds_per_run,
                    f"at a cap of {best.cap}, backfill {best.number} got only about {tasks} at once",
                )
            ]
        if best.seconds_per_run < held / PARALLELISM:
            return []
    return [Limit(held / PARALLELISM, f"by default, Airflow runs {PARALLELISM} tasks at once for each scheduler")]


def _held(costs: Iterable[Cost]) -> float:
    return sum(each.held for each in costs)


def _spread(load: Workload) -> float:
    """How far the mean of so few past runs, and of so few dates, may be off."""
    if len(load.run_seconds) < 2 or not (mean := statistics.mean(load.run_seconds)):
        return MARGIN
    return min(statistics.stdev(load.run_seconds) / mean * math.sqrt(1 / len(load.run_seconds) + 1 / load.dates), 1)
