"""Which code runs ran on, and which they would run on again."""

import re
from collections.abc import Collection
from typing import NamedTuple

from backfills import wording


class Versions(NamedTuple):
    before: Collection[str]
    """Those that the runs had. It is empty if none is known."""
    latest: str
    """Empty if it is not known."""
    is_of_bundle: bool
    """If not, these number the DAG's structure alone, and any run uses the files as they are deployed now."""

    @property
    def before_text(self) -> str:
        return self._name(sorted(self.before))

    @property
    def latest_text(self) -> str:
        return self._name([self.latest] * bool(self.latest))

    @property
    def is_unchanged(self) -> bool:
        return bool(self.latest) and set(self.before) == {self.latest}

    def _name(self, versions: list[str]) -> str:
        short = [each[:8] if re.fullmatch("[0-9a-f]{40,}", each) else each for each in versions]
        return f"{'bundle' if self.is_of_bundle else 'DAG'} version {wording.names(short, 3)}" if versions else ""

    def sentence(self, run_on_latest: bool | None) -> str:
        """What re-runs will use."""
        if not self.is_of_bundle:
            return f"The DAG's files as they are deployed now{f' ({self.latest_text})' * bool(self.latest)}."
        if self.is_unchanged or not self.before:
            return f"The latest, {self.latest_text}{', which they ran on before' * self.is_unchanged}."
        if run_on_latest:
            return f"The latest, {self.latest_text}. Before, they ran on {self.before_text}."
        unless = " unless Airflow is set otherwise" * (run_on_latest is None)
        return f"What they ran on before{unless}, {self.before_text}. The latest is {self.latest_text}."


def versions_of(runs: Collection[tuple[str, str]], latest_bundle: str, latest_number: int | None) -> Versions:
    """`runs` has the bundle version of each, and the DAG versions that its tasks ran on, such as "1, 2"."""
    if latest_bundle:
        return Versions({bundle for bundle, _ in runs if bundle}, latest_bundle, is_of_bundle=True)
    numbers = {numbers.rpartition(", ")[2] for _, numbers in runs if numbers}
    return Versions(numbers, str(latest_number or ""), is_of_bundle=False)
