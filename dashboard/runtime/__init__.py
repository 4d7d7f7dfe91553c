"""Running the processes and our own database: start-up, supervision, liveness and moving."""
