"""Let a backfill that has tried its first dates go on with the others."""

import argparse

from dashboard.cli import steering

describe = steering.describe_target


def run(arguments: argparse.Namespace) -> int:
    target = steering.target_of(arguments)
    from backfills.models import Chain
    from backfills.pacing import trials

    backfill = target.root if isinstance(target, Chain) else target
    if trials.awaits_consent(backfill):
        print(*trials.lines(backfill), sep="\n")
    return steering.steer(target, "continue")
