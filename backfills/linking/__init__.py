"""Links between DAGs: which dates of one DAG another reads, and which dates have gone stale."""
