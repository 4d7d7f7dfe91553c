from django.db import models

from backfills.models.backfill import Backfill
from backfills.models.leased import Leased


class ErrorSearch(Leased):
    """The errors loop's work.

    Someone wants to see why a backfill's tasks failed. The row goes when their logs have been read.
    """

    backfill = models.OneToOneField(Backfill, models.CASCADE, related_name="+")
    problem = models.TextField(blank=True)

    def __str__(self) -> str:
        return f"errors of backfill {self.backfill_id}"
