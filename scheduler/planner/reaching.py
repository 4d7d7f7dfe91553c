"""Drafts a plan with all that it means for linked DAGs, and the other DAGs of its chain."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime

from backfills import wording
from backfills.date_names import name_dates
from backfills.errors import PlainError
from backfills.linking import links, waves
from backfills.linking.reach import Feed, Member, Reach, Touched
from backfills.linking.spreading import Edge, Spread, Standing, Tasks, unknown_rule
from backfills.models import Deployment
from backfills.pacing.estimate import Estimate
from backfills.planning.dates import Span
from backfills.planning.facts import ALL_TASKS, Draft, PlanIssue, PlannedRun, Step
from backfills.planning.request import Blocked, Mode, Request
from backfills.planning.selection import Role
from backfills.records import UNFINISHED
from scheduler.airflow.api.client import Client
from scheduler.airflow.api.rest import ApiError
from scheduler.planner import drafting
from scheduler.planner.pipeline import AirflowPipeline, member_request
from scheduler.run_history import history_of

# What goes without saying of a chain's other DAGs, or is said of the chain as a whole.
_OF_TRIGGERS = ("triggers_dags", "triggers_downstream")
_UNSAID = (
    "nothing_after_trial",
    "overwrites_success",
    "slot_left_free",
    "emits_asset_events",
    "downstream_unknown",
    *_OF_TRIGGERS,
)


def draft(
    request: Request,
    deployment: Deployment,
    client: Client,
    as_of: datetime,
    say: Callable[[str], None] = lambda text: None,
) -> Draft:
    """Works out a request's runs, blockers and warnings.

    Periods that end after `as_of` are left out, and `say` is told each stage.
    """
    result = drafting.draft(request, deployment, client, as_of, say)
    if result.blockers or request.mode == Mode.MARK_SUCCESS:
        return result
    edges = _edges(deployment)
    if not (request.is_chain or any(request.dag_id in edge[:2] for edge in edges)):
        return result
    say("Following its links to other DAGs")
    try:
        with history_of(deployment) as history:
            pipeline = AirflowPipeline(request, deployment, client, history, as_of)
            result.stored_reach = _Reacher(pipeline, result, edges, say).reach().to_stored()
    except PlainError as error:
        if isinstance(error, Blocked) and request.is_chain:
            result.blockers += error.blockers
        elif request.is_chain or (isinstance(error, ApiError) and error.is_transient):
            raise
        else:
            text = f"What this plan needs of other DAGs, and makes stale there, is not known. {error}"
            result.warnings.append(PlanIssue("links_unread", "dag", text))
    return result


def _edges(deployment: Deployment) -> list[Edge]:
    """Those between DAGs that Airflow still has."""
    rows = deployment.links.in_use().filter(upstream__is_stale=False, downstream__is_stale=False)
    rows = rows.defer("upstream__stored_definition", "downstream__stored_definition")
    return [Edge(link.upstream.name, link.downstream.name, strand) for link in rows for strand in link.strands]


class _Reacher:
    def __init__(self, pipeline: AirflowPipeline, result: Draft, edges: list[Edge], say: Callable[[str], None]) -> None:
        self.pipeline, self.request, self.result, self.say = pipeline, pipeline.request, result, say
        self.own_tasks = frozenset(result.tasks.to_run) if result.tasks.roles else None
        self.own = dict.fromkeys((run.period.date for run in result.runs if run.step != Step.SKIP), self.own_tasks)
        self.spread = Spread(self.request, self.own, edges, pipeline)

    def reach(self) -> Reach:
        """It also adds to the draft's own runs, blockers, warnings and estimate."""
        spread, (stale, blind) = self.spread, self.spread.stale()
        needs = list(spread.needs())
        unknown = dict.fromkeys(map(unknown_rule, [*blind, *(edge for edge, _ in needs if edge.strand.rule is None)]))
        self.result.warnings += [PlanIssue("unknown_rule", "dag", text) for text in unknown]
        self.result.warnings += self._of_triggers()
        reach = Reach(needs=list(self._needs(needs)), stale=list(self._stale(stale)), triggered=spread.triggered)
        if not self.request.is_chain:
            return reach
        self.result.blockers += self._unreached()
        self.result.warnings = [
            each for each in self.result.warnings if each.code not in _OF_TRIGGERS or not reach.triggered
        ]
        self.result.warnings += self._warnings()
        if len(spread.order) == 1 and not reach.triggered and spread.work[spread.root] == self.own:
            return reach
        drafts = {dag_id: self._draft_of(dag_id) for dag_id in spread.order}
        members = [_member(dag_id, each) for dag_id, each in drafts.items() if dag_id != spread.root]
        feeds = [
            Feed(upstream=e.upstream, downstream=e.downstream, rule=e.strand.rule)
            for e in spread.feeds
            if e.strand.rule
        ]
        self.result.blockers += _too_many_needs(spread, feeds)
        self.result.warnings += _beyond_trial(spread, feeds) if self.request.pace.try_first else []
        whole = None if self.result.blockers else _estimate(drafts, feeds)
        self.result.seconds, self.result.stored_estimate = (whole.likely, whole.to_stored()) if whole else (None, {})
        return Reach(**{**dict(reach), "order": spread.order, "members": members, "feeds": feeds})

    def _needs(self, needs: Iterable[tuple[Edge, Mapping[datetime, Standing]]]) -> Iterator[Touched]:
        by_dag: dict[str, dict[datetime, Standing]] = defaultdict(dict)
        readers = defaultdict(set)
        for edge, dates in (each for each in needs if each[1]):
            by_dag[edge.upstream] |= dates
            readers[edge.upstream].add(edge.downstream)
        for dag_id, dates in by_dag.items():
            parts = [
                f"{standing} on {self._dates(dag_id, [date for date in dates if dates[date] == standing])}"
                for standing in Counter(dates.values())
            ]
            text = f"{dag_id}, which {wording.names(sorted(readers[dag_id]))} reads, is {'; '.join(parts)}."
            offer = self._offer(with_missing_upstream="yes")
            yield Touched(dag_id=dag_id, dates=len(dates), text=text, offer=offer, label="Include the inputs")

    def _stale(self, stale: Mapping[str, list[datetime]]) -> Iterator[Touched]:
        for dag_id, dates in stale.items():
            text = f"{dag_id} on {wording.count(len(dates), 'date')}: {self._dates(dag_id, dates)}."
            is_included = self.request.with_downstream or dag_id in (self.request.dag_id, *self.request.with_dags)
            offer = {} if is_included else self._offer(with_dags=" ".join([*self.request.with_dags, dag_id]))
            yield Touched(dag_id=dag_id, dates=len(dates), text=text, offer=offer, label=f"Include {dag_id}")

    def _offer(self, **fields: str) -> dict[str, str]:
        return fields | ({"mode": Mode.ORDERED.value} if self.request.mode != Mode.ORDERED else {})

    def _dates(self, dag_id: str, dates: Iterable[datetime]) -> str:
        return name_dates(dates, self.pipeline.facts(dag_id).zone or UTC)

    def _unreached(self) -> Iterator[PlanIssue]:
        request, reached = self.request, self.spread.linked_dags()
        for dag_id in (each for each in request.with_dags if each not in reached):
            try:
                links.dag_named(self.pipeline.deployment, dag_id)
            except PlainError as error:
                text = str(error)
            else:
                text = f"No link leads from {request.dag_id} to {dag_id}. If it reads it, declare that on its page."
            offer = {"with_dags": " ".join(each for each in request.with_dags if each != dag_id)}
            yield PlanIssue("not_linked", "with_dags", text, offer, label=f"Leave {dag_id} out")

    def _of_triggers(self) -> Iterator[PlanIssue]:
        for edge in {each[:2]: each for each in self.spread.beyond_triggers()}.values():
            text = (
                f"Link {edge}: Airflow triggers {edge.upstream}, on dates that cannot be told beforehand, so "
                f"{edge.downstream} and what follows it are not rebuilt. A finding will name their stale dates."
            )
            yield PlanIssue("beyond_trigger", "dag", text)
        pairs = {each.dag_id: each.source for each in self.spread.triggered}
        for dag in self.pipeline.deployment.dags.filter(name__in=pairs, is_paused=True).only("name"):
            text = f"Link {pairs[dag.name]} → {dag.name}: DAG {dag.name} is paused, so no triggered run will start."
            yield PlanIssue("trigger_paused", "dag", text)

    def _warnings(self) -> Iterator[PlanIssue]:
        request, spread = self.request, self.spread
        covered = {*spread.work, *spread.at_work, *spread.after_triggers()}
        if idle := [each for each in request.with_dags if each not in covered]:
            text = f"No date of {wording.names(idle)} reads what this plan writes, so nothing runs there."
            yield PlanIssue("nothing_downstream", "with_dags", text)
        elif request.with_downstream and len(covered) == 1:
            text = f"No other DAG is known to read what this plan writes. Declare a link on the page of {spread.root}."
            yield PlanIssue("nothing_downstream", "with_dags", text)
        for dag_id, dates in spread.at_work.items():
            if dag_id in spread.wanted and (left := dates - spread.work.get(dag_id, {}).keys()):
                text = (
                    f"{dag_id} is at work on {self._dates(dag_id, left)}, and has yet to read its input, so that is "
                    "left to Airflow. If it reads old data, a finding will say so."
                )
                yield PlanIssue("downstream_busy", "with_dags", text)
        if self.pipeline.deployment.is_api_only:
            yield PlanIssue("links_may_be_missing", "with_dags", links.BY_API_ALONE)

    def _draft_of(self, dag_id: str) -> Draft:
        """For the root, that is its own draft, with the dates and tasks that the chain adds."""
        work, is_root = self.spread.work[dag_id], dag_id == self.spread.root
        if is_root and not (
            work := {date: tasks for date, tasks in work.items() if (date, tasks) not in self.own.items()}
        ):
            return self.result
        self.say(f"Planning {dag_id}")
        pipeline, dag = self.pipeline, self.pipeline.facts(dag_id)
        chosen = sorted(frozenset().union(*filter(None, set(work.values()))))
        request = member_request(self.request, dag, [Span(date, date) for date in sorted(work)], chosen)
        found = drafting.draft(request, pipeline.deployment, pipeline.client, pipeline.as_of)
        link = self.spread.reasons[dag_id]
        self.result.blockers += [_of_link(each, link) for each in found.blockers]
        self.result.warnings += [
            _of_link(w, link) for w in found.warnings if w.code not in _UNSAID and w.field != "zone"
        ]
        usual = self.own_tasks if is_root else frozenset(chosen) or None
        found.runs = [self._own_tasks(run, dag_id, found, usual) for run in found.runs]
        if busy := [run.period.date for run in found.runs if run.existing_state in UNFINISHED]:
            text = f"It is at work on {self._dates(dag_id, busy)}. That runs again once it has ended."
            self.result.warnings.append(_of_link(PlanIssue("downstream_busy", "dag", text), link))
        if not is_root:
            return found
        text = f"For other DAGs of the chain, more of {dag_id} runs than was asked for, on {self._dates(dag_id, work)}."
        self.result.warnings.append(_of_link(PlanIssue("more_of_the_root", "dag", text), link))
        runs = {run.period.date: run for run in (*self.result.runs, *found.runs)}
        self.result.runs = [runs[date] for date in sorted(runs, reverse=self.request.is_reversed)]
        return self.result

    def _own_tasks(self, run: PlannedRun, dag_id: str, found: Draft, usual: Tasks) -> PlannedRun:
        """Notes a date's tasks, where they are not those of the DAG's other dates."""
        tasks, only = self.spread.work[dag_id][run.period.date], ""
        if tasks is None and usual is not None:
            only = ALL_TASKS
        elif tasks is not None and tasks != usual:
            brought = {task_id for task_id, role in found.tasks.roles if role in (Role.SETUP, Role.TEARDOWN)}
            only = " ".join(sorted(tasks | brought | self.pipeline.graph(dag_id).setups_and_teardowns(tasks)))
        return run._replace(only=only)


def _beyond_trial(spread: Spread, feeds: list[Feed]) -> list[PlanIssue]:
    held = {spread.root}
    for dag_id in spread.order:
        held |= {feed.downstream for feed in feeds if feed.upstream == dag_id and dag_id in held}
    free = [dag_id for dag_id in spread.order if dag_id not in held]
    text = (
        f"The trial holds back {spread.root} and what reads it. All the dates of {wording.names(free, 3)} run unasked."
    )
    return [PlanIssue("beyond_trial", "try_first", text)] if free else []


def _too_many_needs(spread: Spread, feeds: list[Feed]) -> list[PlanIssue]:
    if not (feed := waves.past_the_limit(feeds, {dag_id: sorted(dates) for dag_id, dates in spread.work.items()})):
        return []
    text = (
        f"Link {feed.upstream} → {feed.downstream}: each date reads so many that over {waves.MOST_NEEDS:,} pairs of "
        "dates would wait for each other, which is the limit. Split the range."
    )
    return [PlanIssue("too_many_needs", "with_dags", text)]


def _of_link(issue: PlanIssue, link: Edge) -> PlanIssue:
    """Of its offers, only one that holds for the whole chain can be taken up."""
    offer = issue.offer if issue.offer and issue.offer.keys() <= {"run_on_latest", "queue"} else None
    return issue._replace(field="with_dags", text=f"Link {link}: {issue.text}", offer=offer, retry_ordinals=())


def _member(dag_id: str, found: Draft) -> Member:
    rows = [run.to_row() for run in found.runs]
    return Member(dag_id=dag_id, rows=rows, tasks=found.tasks, zone_name=str(found.dag_zone or UTC), code=found.code)


def _estimate(drafts: Mapping[str, Draft], feeds: list[Feed]) -> Estimate | None:
    """That of the slowest DAG, stretched to the time that all take together."""
    if not all(each.stored_estimate for each in drafts.values()):
        return None
    dates = {dag_id: [run.period.date for run in each.runs if run.step != Step.SKIP] for dag_id, each in drafts.items()}
    own = {dag_id: Estimate.from_stored(each.stored_estimate) for dag_id, each in drafts.items()}
    lanes = [
        waves.Lane(
            each.at_once, each.likely / math.ceil(len(dates[name]) / each.at_once), [(name, at) for at in dates[name]]
        )
        for name, each in own.items()
    ]
    name = max(own, key=lambda dag_id: own[dag_id].likely)
    hours, limit = [each.task_hours for each in own.values()], own[name].limit
    whole: dict[str, object] = {"other_caps": [], "useful_cap": 0}
    whole["task_hours"] = None if None in hours else sum(filter(None, hours))
    whole["limit"] = limit and f"In {name}, {wording.lower_first(limit)}"
    return own[name].scaled_to(waves.seconds_left(lanes, waves.needs_of(feeds, dates))).model_copy(update=whole)
