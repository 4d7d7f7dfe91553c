"""When an ordered backfill releases its dates, and how long a backfill will take."""
