"""Pause a backfill. For a catch-up or a clear, this pauses the whole DAG."""

import argparse

from dashboard.cli import steering


def describe(parser: argparse.ArgumentParser) -> None:
    steering.describe_target(parser)


def run(arguments: argparse.Namespace) -> int:
    return steering.Target(arguments).steer("pause")
