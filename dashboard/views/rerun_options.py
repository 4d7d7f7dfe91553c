"""The options that the pages of a retry and of a repair share."""

from typing import Any

from django.db.models import QuerySet
from django.http import QueryDict

from backfills.errors import PlainError
from backfills.models import Dag, DagRun
from backfills.models.action_json import RerunOptions, StartFrom
from backfills.planning.request import ON_LATEST
from backfills.planning.selection import parse_names


def options_in(fields: QueryDict) -> RerunOptions:
    """The pages send every choice. Without one, a request does what it did before there was that choice."""
    start_from = fields.get("start_from") or StartFrom.FIRST_TASK
    if start_from not in list(StartFrom):
        raise PlainError(f"Start from must be one of {', '.join(StartFrom)}.")
    return RerunOptions(
        start_from=StartFrom(start_from),
        run_on_latest=ON_LATEST.get(fields.get("run_on_latest", "")),
        overruled=parse_names(" ".join(fields.getlist("overrule_never_rerun"))),
    )


def context_for(dag: Dag, runs: QuerySet[DagRun]) -> dict[str, Any]:
    return {
        "versions": dag.versions_of(runs),
        "can_choose_version": dag.deployment.can_choose_version,
        "marks": dag.never_rerun.all(),
    }
