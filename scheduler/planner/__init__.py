"""Turns a request into a draft plan, by asking Airflow."""

from scheduler.planner.drafting import draft, open_backfill

__all__ = ["draft", "open_backfill"]
