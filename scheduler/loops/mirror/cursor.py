from dataclasses import dataclass, field


@dataclass
class Cursor:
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

    # Only through the API, where `log_time` is how far the log has been read.
    is_log_forbidden: bool = False
    dags_read_at: float = 0.0
    dags_to_list: list[str] = field(default_factory=list)
    """DAGs with a requested backfill or a mismatch, whose backfills are still to be listed."""
    swept_dag: str = ""
    dag_swept_at: float = 0.0
    polled_backfill: int = 0
    """The id of the paused backfill that was last asked about."""
