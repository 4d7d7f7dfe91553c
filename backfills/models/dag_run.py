from django.db import models

from backfills.models.dag import Dag
from backfills.records import RunRecord


class DagRun(models.Model):
    """A mirrored run, in or out of a backfill. Only the mirror writes it.

    A run that leaves Airflow gets `removed_at` and stays. If its id comes back, that is a new row.
    """

    dag = models.ForeignKey(Dag, models.CASCADE, related_name="runs", db_index=False)
    run_id = models.CharField(max_length=250)
    airflow_id = models.BigIntegerField(db_index=True)
    state = models.CharField(max_length=50)
    run_type = models.CharField(max_length=50)
    airflow_backfill_id = models.BigIntegerField(null=True)
    logical_date = models.DateTimeField(null=True)
    partition_key = models.CharField(max_length=250, blank=True)
    run_after = models.DateTimeField()
    queued_at = models.DateTimeField(null=True)
    start_date = models.DateTimeField(null=True)
    end_date = models.DateTimeField(null=True)
    clear_number = models.IntegerField(default=0)
    was_scheduled = models.BooleanField(default=False)
    rerun_conf = models.TextField(blank=True)
    bundle_version = models.CharField(max_length=250, blank=True, default="")
    dag_versions = models.CharField(max_length=100, blank=True, help_text="Those that its tasks ran on.")
    removed_at = models.DateTimeField(null=True)
    tries_due = models.BooleanField(default=False)

    class Meta:
        verbose_name = "DAG run"
        constraints = [
            models.UniqueConstraint(
                fields=["dag", "run_id"], condition=models.Q(removed_at=None), name="one_live_run_per_id"
            )
        ]
        indexes = [
            models.Index(fields=["dag", "-start_date"], name="runs_by_start"),
            models.Index(fields=["dag", "logical_date"], name="runs_by_date"),
            models.Index(fields=["state", "airflow_backfill_id"], name="runs_by_state"),
            # These begin with the DAG, or SQLite would choose another that does, and read all its history.
            models.Index(fields=["dag", "id"], condition=models.Q(tries_due=True), name="runs_with_tries_due"),
            models.Index(fields=["dag", "airflow_id"], condition=models.Q(airflow_backfill_id=None), name="other_runs"),
            models.Index(fields=["dag", "run_id"], condition=models.Q(removed_at__isnull=False), name="removed_runs"),
        ]

    def __str__(self) -> str:
        return self.run_id

    def as_record(self, dag_id: str) -> RunRecord:
        return RunRecord._make(dag_id if name == "dag_id" else getattr(self, name) for name in RunRecord._fields)
