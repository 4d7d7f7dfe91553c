from django.db import models

from backfills.models.backfill import Backfill


class Outline(models.Model):
    """What a backfill's page would otherwise have to read every run for. `backfills.progress.outlines` works it out."""

    backfill = models.OneToOneField(Backfill, models.CASCADE, primary_key=True, related_name="+")
    letters = models.TextField(blank=True, help_text="The outcome of each ordinal.")
    first_started = models.PositiveIntegerField(null=True)
    last_started = models.PositiveIntegerField(null=True)
    versions = models.JSONField(default=list, help_text="DAG version, number of runs, first and last ordinal.")
    retries = models.JSONField(default=list, help_text="How many were real, and how many came from mismatches.")

    def __str__(self) -> str:
        return f"outline of backfill {self.backfill_id}"
