"""What happens: the Celery app, the loops, and all talk with the outside."""

from backfills import old_names as old_names
