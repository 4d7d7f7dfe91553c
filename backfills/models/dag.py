from django.db import models

from backfills.models.deployment import Deployment
from backfills.records import DagRecord


class Dag(models.Model):
    deployment = models.ForeignKey(Deployment, models.CASCADE, related_name="dags")
    # Airflow's dag_id. That name would clash with the column of each foreign key to this model.
    name = models.CharField("DAG id", max_length=250)
    is_paused = models.BooleanField(default=False)
    is_stale = models.BooleanField(default=True)
    max_active_runs = models.IntegerField(null=True)
    schedule = models.TextField(blank=True)

    class Meta:
        verbose_name = "DAG"
        constraints = [models.UniqueConstraint(fields=["deployment", "name"], name="one_dag_per_name")]

    def __str__(self) -> str:
        return self.name

    def as_record(self) -> DagRecord:
        return DagRecord(self.name, self.is_paused, self.is_stale, self.max_active_runs, self.schedule)
