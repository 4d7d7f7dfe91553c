"""The report on a chain: how it stands as a whole, and the report on each of its backfills."""

from datetime import datetime

from django.db.models import Count
from pydantic import BaseModel

from backfills import wording
from backfills.hiding import screen
from backfills.linking import inputs
from backfills.models import Chain, TriggeredRun
from backfills.progress import report_text
from backfills.progress.report import Report, report_of
from backfills.progress.report_text import Section

_STATES = {
    "success": "led to a run that succeeded",
    "failed": "led to a run that failed",
    TriggeredRun.AWAITED: "led to no run yet",
    TriggeredRun.UNTOLD: "led to no run that can be found",
}


class ChainReport(BaseModel):
    id: int
    dag_id: str
    deployment: str
    status: str
    verdict: str
    is_final: bool
    counts: dict[str, int]
    created_at: datetime
    ended_at: datetime | None
    held: list[str]
    triggered: list[str]
    backfills: list[Report]
    hidden_dags: int = 0
    """How many more it has, which the reader may not see."""

    @property
    def sections(self) -> list[Section]:
        whole = [f"{each.dag_id}: {each.verdict} ({report_text.counts(each)})." for each in self.backfills]
        if self.ended_at:
            took = wording.duration(self.ended_at - self.created_at)
            whole.append(f"It ended at {wording.moment(self.ended_at)}, {took} after it was requested.")
        own = [
            Section("The chain", [*whole, *hidden_lines(self.hidden_dags), *self.held]),
            Section("What Airflow triggered", self.triggered),
        ]
        parts = (
            Section(f"{each.dag_id}: {wording.lower_first(section.heading)}", section.lines)
            for each in self.backfills
            for section in report_text.sections(each)
            if section.lines != ["None."] and section.heading != report_text.OTHER_DAGS
            if each.dag_id == self.dag_id or section.heading != report_text.ASKED
        )
        return [*(section for section in own if section.lines), *parts]

    def markdown(self) -> str:
        title = f"Chain {self.id} from {self.dag_id}: {self.verdict}"
        return report_text.markdown_of(title, report_text.counts_of(self.counts), self.sections)


def report_on(chain: Chain) -> ChainReport:
    report = ChainReport(
        id=chain.pk,
        dag_id=chain.root.dag.name,
        deployment=chain.deployment.name,
        status=chain.status,
        verdict=chain.status_label,
        is_final=not chain.is_active and chain.are_tasks_read,
        counts=chain.counts,
        created_at=chain.created_at,
        ended_at=chain.ended_at,
        held=held_lines(chain),
        triggered=triggered_lines(chain),
        backfills=[report_of(each) for each in chain.shown_members],
        hidden_dags=chain.hidden_dags,
    )
    return screen().model(report)


def hidden_lines(dags: int) -> list[str]:
    return [f"It also has {wording.count(dags, 'DAG')} that you may not see."] * bool(dags)


def held_lines(chain: Chain) -> list[str]:
    return list(filter(None, (inputs.held_sentence(each) for each in chain.members if each.is_fed and each.is_active)))


def triggered_lines(chain: Chain) -> list[str]:
    """A sentence for each DAG that Airflow triggers."""
    tallies = chain.triggered_runs.values_list("dag_name", "state").annotate(n=Count("*")).order_by("state")
    members, lines = {each.dag.name for each in chain.members}, []
    for dag_id in dict.fromkeys(each.dag_id for each in chain.triggers):
        sources = {each.source for each in chain.triggers if each.dag_id == dag_id}
        states = ", ".join(
            f"{n:,} {_STATES.get(state, f'led to a run that is {state}')}"
            for name, state, n in tallies
            if name == dag_id
        )
        news = f"Of their dates, {states}." if states else "None of their dates has succeeded yet."
        news = "Those runs are not followed." if sources.isdisjoint(members) else news
        lines.append(f"Airflow triggers {dag_id} from the runs of {wording.names(sorted(sources))}. {news}")
    return lines
