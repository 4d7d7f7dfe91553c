"""The mirror loop, and the steps of its cycle."""

from scheduler.loops.mirror.loop import due_ids, step, sync

__all__ = ["due_ids", "step", "sync"]
