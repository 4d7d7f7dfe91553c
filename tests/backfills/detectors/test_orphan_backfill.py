from backfills.detectors.orphan_backfill import detect
from tests.support.records import START, at, whole


def test_a_reversed_range_is_flagged_at_once_and_blocks_the_dag():
    fault = detect(whole(from_date=START), at(1))

    assert fault.summary == "No runs: its date range is reversed"
    assert "refuses new backfills" in fault.evidence[-1]


def test_a_young_backfill_without_runs_is_being_created():
    assert detect(whole(), at(120)) is None


def test_a_slow_or_closed_one_may_still_be_being_created():
    for backfill, now in ((whole(), at(121)), (whole(completed=20), at(21))):
        assert detect(backfill, now).summary == "No runs yet: it may still be being created"


def test_hours_later_it_is_not_being_created():
    assert detect(whole(completed=140), at(7200)).summary == "No runs were ever created"


def test_skipped_dates_are_not_an_orphan():
    assert detect(whole(None, None, completed=20), at(7200)) is None
