"""The release loop of ordered backfills, and their controls."""

from scheduler.loops.release.loop import due_ids, step

__all__ = ["due_ids", "step"]
