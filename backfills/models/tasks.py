"""The tasks of backfills' runs. They are kept by ordinal, since Airflow overwrites them when a date runs again."""

from django.db import models

from backfills.models.backfill import Backfill
from backfills.progress.task_states import TaskCell


class TaskColumn(models.Model):
    """Every task of one ordinal."""

    backfill = models.ForeignKey(Backfill, models.CASCADE, related_name="task_columns", db_index=False)
    ordinal = models.PositiveIntegerField()
    bundle_version = models.CharField(max_length=250, blank=True, help_text="Such as a commit, where there is one.")
    stored_cells = models.JSONField(default=dict, help_text="By task id, the fields of its cell.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["backfill", "ordinal"], name="one_column_per_ordinal")]

    def __str__(self) -> str:
        return f"tasks of ordinal {self.ordinal}"

    @property
    def cells(self) -> dict[str, TaskCell]:
        return {task_id: TaskCell(*values[: len(TaskCell._fields)]) for task_id, values in self.stored_cells.items()}


class TaskBlock(models.Model):
    """The sums of some hundreds of columns, so that a page need not read them."""

    backfill = models.ForeignKey(Backfill, models.CASCADE, related_name="task_blocks", db_index=False)
    number = models.PositiveIntegerField()
    runs = models.TextField(blank=True, help_text="A letter for each ordinal's run.")
    rows = models.JSONField(default=dict, help_text="By task id, a letter for each ordinal.")
    seconds = models.JSONField(default=list, help_text="How long each successful run took.")
    spent = models.JSONField(default=dict, help_text="By task id, where its time went.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["backfill", "number"], name="one_block_per_number")]

    def __str__(self) -> str:
        return f"task block {self.number} of backfill {self.backfill_id}"
