from datetime import timedelta

from django.db import models

from backfills.models.backfill import Backfill
from backfills.models.leased import Leased


class ErrorSearch(Leased):
    """The errors loop's work.

    A backfill has failed tasks whose logs are unread, or other inquiries. The row goes when all are answered.
    """

    AFTER_FAILURE = timedelta(minutes=1)

    backfill = models.OneToOneField(Backfill, models.CASCADE, related_name="+")
    problem = models.TextField(blank=True)

    def __str__(self) -> str:
        return f"errors of backfill {self.backfill_id}"
