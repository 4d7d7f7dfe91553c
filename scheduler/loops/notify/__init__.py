"""The loops that write alerts, deliver them and ping the heartbeat."""

from scheduler.loops.notify.loop import due_ids, step

__all__ = ["due_ids", "step"]
