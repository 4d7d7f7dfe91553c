"""What every endpoint shares: safe inputs, paging and documented errors."""

from typing import Annotated, Any, TypeVar

from django.db.models import Model, QuerySet
from ninja import Schema, Status
from ninja.errors import HttpError
from ninja.pagination import LimitOffsetPagination
from pydantic import BaseModel, ConfigDict, Field

from backfills.models.action_json import RerunOptions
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


def narrowed(rows: QuerySet[Row], **filters: object) -> QuerySet[Row]:
    return rows.filter(**{lookup: value for lookup, value in filters.items() if value is not None})
