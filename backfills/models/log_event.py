from django.db import models

from backfills.models.deployment import Deployment
from backfills.records import EventRecord


class LogEvent(models.Model):
    """A row of Airflow's log that findings or outcomes depend on. It outlives Airflow's own purges."""

    deployment = models.ForeignKey(Deployment, models.CASCADE, related_name="events", db_index=False)
    airflow_id = models.BigIntegerField()
    at = models.DateTimeField()
    kind = models.CharField(max_length=20)
    dag_id = models.CharField("DAG id", max_length=250, blank=True)
    run_id = models.CharField(max_length=250, blank=True)
    task_id = models.CharField(max_length=250, blank=True)
    map_index = models.IntegerField(default=-1)
    try_number = models.IntegerField(default=0)
    user = models.CharField(max_length=500, blank=True)
    airflow_backfill_id = models.BigIntegerField(null=True)
    state = models.CharField(max_length=50, blank=True)
    executor_state = models.CharField(max_length=50, blank=True)
    deferred_at = models.DateTimeField(null=True)
    region = models.CharField(max_length=50, blank=True, default="")
    executor_reason = models.TextField(blank=True, default="")
    is_ours = models.BooleanField(default=False, db_default=False)
    first_date = models.DateTimeField(null=True)
    last_date = models.DateTimeField(null=True)
    review_due = models.BooleanField(default=False)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["deployment", "airflow_id", "at", "dag_id", "run_id"], name="one_mirror_per_event"
            )
        ]
        indexes = [
            models.Index(fields=["deployment", "dag_id", "run_id"], name="events_by_run"),
            models.Index(fields=["deployment"], condition=models.Q(review_due=True), name="events_to_review"),
        ]

    def __str__(self) -> str:
        return f"{self.kind} {self.dag_id} {self.run_id}".strip()

    def as_record(self) -> EventRecord:
        return EventRecord._make(getattr(self, name) for name in EventRecord._fields)
