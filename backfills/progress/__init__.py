"""How a backfill stands: its status, outcomes, forecast, waits, failures and coverage."""
