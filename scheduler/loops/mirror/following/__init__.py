"""Opens catch-ups and clears as backfills, and gives them their dates. Their runs are mirrored like any other."""
