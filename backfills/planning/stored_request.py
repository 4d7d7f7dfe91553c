"""A plan's request as it was read when the plan was asked for. A later release may read the same text otherwise."""

import json
from collections.abc import Mapping
from dataclasses import fields
from datetime import datetime
from typing import Self

from backfills.pacing.pace import Pace
from backfills.planning.dates import Span, parse_zone
from backfills.planning.request import DEFAULT_CAP, Mode, Request
from backfills.planning.selection import Selection
from backfills.storage.stored_json import StoredJson

_NAMES = [field.name for field in fields(Request) if field.name not in ("zone", "conf", "typed", "is_member")]


class StoredRequest(StoredJson):
    """The fields of a `Request`. It is empty in a plan that an earlier release stored."""

    dag_id: str = ""
    mode: Mode = Mode.NATIVE
    first: datetime | None = None
    last: datetime | None = None
    dates: list[Span] = []
    zone: str = "UTC"
    is_reversed: bool = False
    cap: int = DEFAULT_CAP
    reprocess: str = "none"
    conf: str = "{}"
    """As JSON text, in which PostgreSQL keeps the order of keys and the form of numbers."""
    run_on_latest: bool | None = None
    stop_after_failures: int | None = None
    use_all_slots: bool = False
    note: str = ""
    left_out: list[str] = []
    selection: Selection = Selection()
    overruled: list[str] = []
    mode_reason: str = ""
    with_downstream: bool = False
    with_dags: list[str] = []
    with_missing_upstream: bool = False
    pace: Pace = Pace()
    queue: bool = False

    @classmethod
    def of(cls, request: Request) -> Self:
        return cls(
            zone=str(request.zone), conf=json.dumps(request.conf), **{name: getattr(request, name) for name in _NAMES}
        )

    def request(self, typed: Mapping[str, str]) -> Request | None:
        """The request that was read from `typed`, or None if it was not stored."""
        if not (self.dag_id and self.first and self.last):
            return None
        same = {name: getattr(self, name) for name in _NAMES}
        return Request(zone=parse_zone(self.zone), conf=json.loads(self.conf), typed=typed, **same)
