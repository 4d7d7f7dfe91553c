"""The `backfillwatch` command: one module for each subcommand."""

from dashboard.cli.entry import main

__all__ = ["main"]
