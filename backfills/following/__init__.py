"""The rules for what Airflow re-processes without a backfill: catch-ups and clears."""
