"""Which releases of Airflow we know.

What differs in reading them is in `db/schema.py` and `api/release.py`, and what they let a plan do is in `DagFacts`.
"""

import re
from dataclasses import replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The command line imports this module, and must start quickly.
    from backfills.progress.wait_evidence import AirflowHealth

NEWEST = "3.4"
# What a database is called that is newer than that. It does not hold its release's number.
NEWER = f"{NEWEST}+"


def numbers(version: str) -> tuple[int, ...]:
    """The major, minor and patch numbers in a version, as far as it has them."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def examines_ordinary_runs_first(release: str) -> bool:
    """Whether its scheduler puts running runs outside backfills first. Queued ones come first in every release."""
    return numbers(release) < (3, 4)


def as_it_schedules(health: "AirflowHealth", release: str) -> "AirflowHealth":
    """Leaves out the runs being served, where the scheduler serves all in turn and they crowd nothing out."""
    if examines_ordinary_runs_first(release):
        return health
    return replace(health, ordinary_being_served=0, backfills_being_served=0)


def notice(release: str) -> str:
    """A warning if this release is newer than any that we know, or else nothing."""
    if release != NEWER and numbers(release)[:2] <= numbers(NEWEST):
        return ""
    return (
        f"This Airflow is newer than any that backfillwatch was tested with, so it is read as {NEWEST} would be. "
        "Look for an upgrade of backfillwatch."
    )
