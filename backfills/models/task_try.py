from django.db import models

from backfills.models.dag_run import DagRun
from backfills.records import FAILED


class TaskTry(models.Model):
    """One try of a task. Tasks that succeeded first time are not mirrored, unless the run had a mismatch."""

    dag_run = models.ForeignKey(DagRun, models.CASCADE, related_name="tries", db_index=False)
    task_id = models.CharField(max_length=250)
    map_index = models.IntegerField(default=-1)
    region = models.CharField(max_length=50, blank=True, default="", help_text="Tells the passes of a loop apart.")
    try_number = models.IntegerField()
    state = models.CharField(max_length=50, blank=True)
    start_date = models.DateTimeField(null=True)
    end_date = models.DateTimeField(null=True)
    is_current = models.BooleanField()
    error = models.TextField(blank=True, help_text="From its log.")
    note = models.TextField(blank=True, default="", help_text="What a person wrote on it in Airflow.")
    is_kept = models.BooleanField(
        default=False, help_text="Airflow no longer shows it so, but it has an error or a note."
    )

    class Meta:
        verbose_name_plural = "task tries"
        constraints = [
            models.UniqueConstraint(
                fields=["dag_run", "task_id", "map_index", "try_number", "region"], name="one_row_per_try"
            )
        ]

    def __str__(self) -> str:
        return f"{self.task_id} try {self.try_number}"

    @property
    def never_ran(self) -> bool:
        """Whether it is over without having started: it was cleared, marked or given up on first."""
        return self.start_date is None and (not self.is_current or self.state == FAILED)
