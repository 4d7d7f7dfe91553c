from datetime import datetime

from django.db import models

from backfills.models.backfill import Backfill
from backfills.models.dag_run import DagRun
from backfills.progress.wait_evidence import Awaited
from backfills.storage.stored_json import StoredJson


class Answer(StoredJson):
    """What Airflow's API said to an inquiry."""

    lines: list[str] = []
    """The end of a log, or the unmet dependencies."""
    problem: str = ""
    awaited_dag: str = ""
    awaited_dates: list[datetime] = []

    @property
    def awaited(self) -> Awaited | None:
        return Awaited(self.awaited_dag, self.awaited_dates) if self.awaited_dates else None


class Inquiry(models.Model):
    """A question on one try that only Airflow's API can answer. The errors loop asks it, so that nothing waits."""

    class Topic(models.TextChoices):
        LOG = "log"
        DEPENDENCIES = "dependencies"

    backfill = models.ForeignKey(Backfill, models.CASCADE, related_name="inquiries", db_index=False)
    dag_run = models.ForeignKey(DagRun, models.CASCADE, related_name="+")
    topic = models.CharField(max_length=20, choices=Topic)
    task_id = models.CharField(max_length=250)
    map_index = models.IntegerField(default=-1)
    region = models.CharField(max_length=50, blank=True)
    try_number = models.IntegerField()
    is_due = models.BooleanField(default=True)
    answered_at = models.DateTimeField(null=True)
    stored_answer = models.JSONField(default=dict)

    class Meta:
        verbose_name_plural = "inquiries"
        constraints = [
            models.UniqueConstraint(
                fields=["backfill", "dag_run", "topic", "task_id", "map_index", "try_number", "region"],
                name="one_inquiry_per_question",
            )
        ]

    def __str__(self) -> str:
        return f"{self.topic} of {self.task_id} try {self.try_number}"

    @property
    def answer(self) -> Answer:
        return Answer.from_stored(self.stored_answer)
