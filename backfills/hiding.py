"""Keeps the names of DAGs from a reader who may not see them. Stored sentences on one DAG often name others."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from functools import cached_property
from typing import Any, TypeVar

from django.apps import apps
from pydantic import BaseModel

from backfills.rights import Rights, Role
from backfills.storage import bulk

HIDDEN = "[hidden DAG]"
_NAME = re.compile(r"(?:DAG )?(\w(?:[\w.-]*\w)?)")
# What these keys hold is never a DAG's name, however like one it may be.
_NO_DAGS = frozenset(
    {"kind", "state", "status", "outcome", "origin", "severity", "cause", "code", "mode", "step", "field", "tone"}
    | {"task_id", "task_ids", "tasks", "kept_tasks", "groups", "reprocess", "deployment", "role", "path", "thread"}
    | {"username", "created_by", "name", "teams", "api_url", "caveat", "kinds", "verdict"}
)
Model = TypeVar("Model", bound=BaseModel)


class Screen:
    """Hides the DAGs that none of some readers may see. With no readers it hides nothing."""

    def __init__(self, readers: Sequence[Rights] = ()) -> None:
        self._readers = () if any(each.holds_everywhere(Role.VIEWER) for each in readers) else readers

    def __bool__(self) -> bool:
        return bool(self._readers)

    def hides(self, dag_pk: int) -> bool:
        return bool(self) and not any(each.holds(Role.VIEWER, dag_pk) for each in self._readers)

    @cached_property
    def names(self) -> frozenset[str]:
        """One that is also the name of a visible DAG, in another deployment, is no secret."""
        dags = list(bulk.select(apps.get_model("backfills", "Dag").objects.all(), "pk", "name")) if self else []
        seen = frozenset[int]().union(*(each.dag_pks(Role.VIEWER) for each in self._readers))
        return frozenset({name for _, name in dags} - {name for pk, name in dags if pk in seen})

    def text(self, text: str) -> str:
        return _NAME.sub(lambda match: HIDDEN if match[1] in self.names else match[0], text) if self else text

    def data(self, value: Any) -> Any:
        """The same for every text in JSON data. An offer that names a hidden DAG is dropped."""
        if not self or isinstance(value, Enum):
            return value
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list | tuple):
            return [self.data(each) for each in value]
        if not isinstance(value, dict):
            return value
        shown = {key: each if key in _NO_DAGS else self.data(each) for key, each in value.items()}
        return shown if shown.get("offer") == value.get("offer") else shown | {"offer": {}}

    def model(self, value: Model) -> Model:
        return value.model_validate(self.data(value.model_dump())) if self else value


_current: ContextVar[Screen | None] = ContextVar("screen", default=None)


def screen() -> Screen:
    """That of whoever is being answered or written to. In the loops, it hides nothing."""
    return _current.get() or Screen()


@contextmanager
def screened_for(readers: Sequence[Rights]) -> Iterator[Screen]:
    token = _current.set(Screen(readers))
    try:
        yield screen()
    finally:
        _current.reset(token)


def screen_from_now(reader: Rights) -> None:
    """Until the `screened_for` around the caller ends."""
    _current.set(Screen([reader]))
