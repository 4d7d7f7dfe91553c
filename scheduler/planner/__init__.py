"""Turns a request into a draft plan, by asking Airflow."""

from scheduler.planner.reaching import draft
from scheduler.planner.rivals import open_backfill

__all__ = ["draft", "open_backfill"]
