"""The mirror's position in one Airflow, kept in `Deployment.cursor`."""

from datetime import datetime
from typing import Any

from pydantic import Field

from backfills.storage.stored_json import StoredJson


class Cursor(StoredJson):
    """How far the mirror has got. Stored as JSON; losing it costs only a re-read."""

    is_fresh: bool = True
    """Nothing has been read with this cursor, so whatever is stored must be read again."""
    surveyed_at: float = 0.0
    """When all DAGs and all backfills' own rows were last read."""
    log_id: int = 0
    log_time: str = ""
    """The time of row `log_id`. Another time there means that the database was reset."""
    newest_run_id: int = 0
    swept_run_id: int = 0
    is_first_sweep: bool = True
    is_log_forbidden: bool = False
    """The log cannot be read: the API user may not, or a newer release's table is not as we know it."""

    # Only through the API, where `log_time` is how far the log has been read.
    dags_read_at: float = 0.0
    dags_to_list: list[str] = Field(default_factory=list)
    """DAGs with a requested backfill or a mismatch, whose backfills are still to be listed."""
    swept_dag: str = ""
    dag_swept_at: float = 0.0
    polled_backfill: int = 0
    """The id of the paused backfill that was last asked about."""

    # For both again. New fields go last, since it was released with positional arguments.
    are_definitions_owed: bool = True
    """Every DAG's definition is to be compared with ours, and not only those that may have changed."""
    defined_until: datetime | None = None
    """DAG versions from before this time have been read."""
    redefined_dag: str = ""
    """The last of the DAGs whose turn it was to be checked for a definition rewritten in place."""
    reread_finding: int = 0
    """The last of the unsettled mismatches whose turn it was to be read again."""
    dag_count: int = 0
    """How many DAGs the last survey read."""
    examined_at: float = 0.0
    """When the tasks of running backfills, and the reasons for waiting, were last read."""
    lacks_tasks: bool = False
    """A newer release's tables of tasks are not as we know them."""
    others_running: int = 0
    """A hash of the running runs outside backfills, as the last cycle stored them."""
    replica_lag_seconds: float = 0.0
    """How old the data was when it was last read, if the database is a replica."""

    def __init__(self, /, *values: Any, **named: Any) -> None:
        # Released with positional arguments, which a pydantic model does not take.
        super().__init__(**dict(zip(list(Cursor.model_fields)[: len(values)], values, strict=True)), **named)

    def to_stored(self) -> dict[str, Any]:
        """The value for `Deployment.cursor`, with every key."""
        return self.model_dump(mode="json")
