"""The links loop: learns date rules, keeps the links, and finds stale dates."""

from scheduler.loops.links.loop import catch_up, due_ids, step

__all__ = ["catch_up", "due_ids", "step"]
