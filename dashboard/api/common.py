"""What every endpoint shares: safe inputs, paging and documented errors."""

from datetime import datetime
from typing import Annotated, Any, TypeVar

from django.db.models import Model, QuerySet
from ninja import Schema, Status
from ninja.errors import HttpError
from ninja.pagination import LimitOffsetPagination
from pydantic import BaseModel, ConfigDict, Field

from backfills import actions
from backfills.models import Backfill
from backfills.models.action import ActionKind
from backfills.models.action_json import RerunOptions
from backfills.pacing.pace import Pace
from backfills.planning.dates import parse_zone
from backfills.planning.selection import MOST_NAMES
from dashboard.api.errors import Error

Row = TypeVar("Row", bound=Model)

Accepted = Status[Row]
# PostgreSQL can neither store NUL nor be asked about it.
Text = Annotated[str, Field(max_length=1000, pattern=r"^[^\x00]*$")]
Id = Annotated[int, Field(ge=1, lt=2**53)]


class Body(BaseModel):
    """A misspelt field is refused: ignoring `ordinal` for `ordinals` would retry every run."""

    model_config = ConfigDict(extra="forbid", strict=True)


class RerunIn(Body):
    run_on_latest_version: bool | None = Field(
        default=None, description="Left out: as the backfill has it, or as Airflow does."
    )
    overrule_never_rerun: list[Text] = Field(
        default=[], max_length=MOST_NAMES, description="Marked tasks to run all the same."
    )

    def as_options(self) -> RerunOptions:
        return RerunOptions(run_on_latest=self.run_on_latest_version, overruled=self.overrule_never_rerun)


class PaceIn(Body):
    start_at: Text = Field(default="", description="Release nothing before this time, such as `2026-05-13 20:00`.")
    window: Text = Field(default="", description="Release only then, such as `Mon-Fri 20:00-06:00, Sat-Sun`.")
    finish_in_window: bool = Field(default=False, description="Release nothing that would likely run past its end.")
    try_first: int = Field(default=0, ge=0, description="Run so many dates, then wait for `continue`.")
    yield_to_schedule: bool = False
    stop_rate: Text = Field(default="", description="Stop at a rate of failures, such as `20% of the last 20`.")

    def typed_pace(self) -> dict[str, str]:
        """The fields that were sent, as the form would send them."""
        sent = self.model_dump(include=set(PaceIn.model_fields), exclude_unset=True)
        return {name: "yes" if value is True else str(value or "") for name, value in sent.items()}


class NewPace(PaceIn):
    """A field that is left out stays as it is, and an empty one is unset."""

    zone: Text = Field(default="UTC", description="Of a time or a window that names none.")

    def applied_to(self, before: Pace, now: datetime) -> Pace:
        return actions.changed_pace(before, self.typed_pace(), parse_zone(self.zone), now)


class Cancel(Body):
    stop_running: bool = Field(default=False, description="Also mark its running runs failed, which kills their tasks.")

    @property
    def kind(self) -> ActionKind:
        return ActionKind.STOP if self.stop_running else ActionKind.CANCEL


class Paging(LimitOffsetPagination):
    class Input(Schema):
        limit: int = Field(100, ge=1, le=1000)
        offset: int = Field(0, ge=0, le=10**9)


def reads(schema: Any) -> dict[Any, Any]:
    return {200: schema, frozenset({400, 401, 403, 404, 422}): Error}


def writes(schema: Any, status: int = 202) -> dict[Any, Any]:
    return {status: schema, frozenset({400, 401, 403, 404, 409, 411, 413, 422}): Error}


def accepted(row: Row) -> Accepted[Row]:
    return Status(202, row)


def one(rows: QuerySet[Row], **lookup: object) -> Row:
    if row := rows.filter(**lookup).first():
        return row
    raise HttpError(404, f"There is no {rows.model._meta.verbose_name} {next(iter(lookup.values()))!r}.")


def one_backfill(pk: int) -> Backfill:
    return one(Backfill.objects.select_related("dag", "deployment"), pk=pk)


def narrowed(rows: QuerySet[Row], **filters: object) -> QuerySet[Row]:
    return rows.filter(**{lookup: value for lookup, value in filters.items() if value is not None})
