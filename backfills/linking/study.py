"""What the past runs of a sensor, or of a task whose target is a template, have shown."""

from datetime import datetime, tzinfo

from backfills import wording
from backfills.linking import date_rules
from backfills.linking.date_rules import DateRule
from backfills.storage.stored_json import StoredJson

FEWEST_DATES = 2
NOT_YET = "Its past runs have not been read yet."


class Study(StoredJson):
    target: str = ""
    target_tasks: list[str] = []
    samples: dict[datetime, list[datetime]] = {}
    """For each of its latest dates, the dates that it looked for."""
    older: dict[datetime, list[datetime]] = {}
    """The same around the last clock change."""
    tries: dict[datetime, int] = {}
    """The try that each sample is from, so that no log is read twice."""
    problem: str = ""

    def rule(self, zone: tzinfo, upstream_zone: tzinfo) -> tuple[DateRule | None, str]:
        """The rule that it followed, and how that is known. Or None, and why."""
        dates = wording.count(len(self.samples), "date")
        if not self.samples:
            return None, self.problem or NOT_YET
        if len(self.samples) < FEWEST_DATES:
            return None, "Its sensor's logs show only one date, which is too few to check a rule on."
        rule = date_rules.learn(self.samples, zone, upstream_zone, self.older)
        if rule is None:
            return None, f"What its sensor looked for on its last {dates} follows no one rule."
        has_held = self.older and all(each.fits(self.older) for each in rule.reckonings)
        return rule, f"Learned from what its sensor looked for on {dates}{', and at a clock change' * bool(has_held)}."
