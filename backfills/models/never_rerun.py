from django.db import models
from django.utils import timezone

from backfills.models.dag import Dag
from backfills.models.scoped import ScopedQuerySet


class NeverRerunQuerySet(ScopedQuerySet["NeverRerun"]):
    pass


class NeverRerun(models.Model):
    """A mark on a task that must not run again for a date on which it has succeeded."""

    dag = models.ForeignKey(Dag, models.CASCADE, related_name="never_rerun", db_index=False)
    task_id = models.CharField(max_length=250)
    reason = models.TextField()
    created_by = models.CharField(max_length=150)
    created_at = models.DateTimeField(default=timezone.now)

    objects = NeverRerunQuerySet.as_manager()

    class Meta:
        verbose_name = "“never re-run” mark"
        ordering = ["task_id"]
        constraints = [models.UniqueConstraint(fields=["dag", "task_id"], name="one_mark_per_task")]

    def __str__(self) -> str:
        return f"{self.task_id} ({self.reason})"
