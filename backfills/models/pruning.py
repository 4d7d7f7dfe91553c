from django.db import models

from backfills.models.deployment import Deployment
from backfills.models.leased import Leased


class Pruning(Leased):
    """The prune loop's work: one row for the daily pass, and one for each deployment that is being removed."""

    name = models.CharField(max_length=40, unique=True)
    deployment = models.OneToOneField(Deployment, models.CASCADE, null=True, related_name="removal")

    def __str__(self) -> str:
        return self.name
