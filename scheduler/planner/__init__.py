"""Turns a request into a draft plan, by asking Airflow."""

from scheduler.planner.drafting import open_backfill
from scheduler.planner.reaching import draft

__all__ = ["draft", "open_backfill"]
