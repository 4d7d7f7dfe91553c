"""From what a person typed to the exact runs of a backfill, with its blockers and warnings."""
