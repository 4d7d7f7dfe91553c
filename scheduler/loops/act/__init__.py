"""The act loop, and a handler for each kind of action."""

from scheduler.loops.act.loop import due_ids, step

__all__ = ["due_ids", "step"]
