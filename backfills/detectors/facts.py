"""Typed models of the facts of each kind of finding. A repair keeps a copy of its finding's facts as its arguments."""

from backfills.storage.stored_json import StoredJson


class Facts(StoredJson):
    """What can be read of the facts of any kind. A kind that has only `ordinals` needs no model of its own."""

    ordinals: list[int] = []
    """The runs concerned, which the grid marks."""


class StrandedFacts(Facts):
    will_start: bool | None = None
    """Whether the runs start after all, as they do in a backfill that was merely closed early."""


class OutOfOrderFacts(Facts):
    """Which runs started out of turn. Its `ordinals` are those that started too soon."""

    bypassed_ordinals: list[int] = []


class MismatchFacts(Facts):
    run_id: str = ""
    task_id: str = ""
    map_index: int = -1
    try_number: int = 0
    region: str = ""
    """Stored only for a task in a loop."""
    after_deferral: bool | None = None
    """None where a deferral is only inferred."""
    outcome: str = ""
    """What became of the task, such as `lost` or `recovered`."""
    executor_reason: str = ""
    """Stored only where it is known why the executor failed the try."""


class CapFacts(Facts):
    """How far a cap was exceeded. Its `ordinals` are the runs that were running together at the peak."""

    peak: int = 0
    cap: int = 0


class MissingRunsFacts(Facts):
    expected: int = 0
    missing: int = 0


class BlockedFacts(Facts):
    cause: str = ""
    """The code of the backfill's wait."""


class UndoneFacts(Facts):
    """Those of `hidden_failure`, `nothing_ran` and `unwanted_rerun`."""

    task_ids: list[str] = []


class StaleFacts(Facts):
    upstream_dag_id: str = ""
    stale_dates: list[str] = []
    """Logical dates of the finding's own DAG."""
