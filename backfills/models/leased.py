from django.db import models
from django.utils import timezone


class Leased(models.Model):
    """A row that is also a piece of due work. `scheduler.leases` claims it."""

    due_at = models.DateTimeField(default=timezone.now, null=True, editable=False)
    lease_token = models.UUIDField(null=True, editable=False)
    leased_until = models.DateTimeField(null=True, editable=False)

    class Meta:
        abstract = True
