"""What happens: the Celery app, the loops, and all talk with the outside."""
