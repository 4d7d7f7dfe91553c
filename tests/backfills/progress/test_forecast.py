import json
from datetime import datetime
from pathlib import Path

from backfills.progress.forecast import forecast
from tests.support.records import at
from tests.support.replay import error_of_estimate


def spans(*pairs):
    return [(at(start), at(end)) for start, end in pairs]


def test_a_real_backfill_replayed():
    stored = json.loads((Path(__file__).parents[2] / "fixtures/replay.json").read_text())
    runs = [tuple(map(datetime.fromisoformat, run)) for run in stored]

    error, is_in_range = error_of_estimate(runs, cap=3, done=0.25)

    assert len(runs) == 120 and abs(error) <= 0.2 and is_in_range


def test_runs_that_overlap():
    found = forecast(spans((0, 60), (0, 60), (60, 120), (60, 120)), [], 10, 2, [], at(120))

    assert (found.runs_per_hour, found.likely) == (120, at(420))
    assert found.earliest < found.likely < found.latest


def test_paused_time_is_left_out():
    found = forecast(spans((0, 600), (600, 1200), (90_000, 90_599)), [], 3, 1, [], at(90_599))
    assert found.likely == at(90_599 + 1800)


def test_the_dags_history_stands_in_until_it_has_runs_of_its_own():
    found = forecast([], [], 10, 2, [59, 59, 59], at(0))
    assert (found.likely, found.is_from_history) == (at(300), True)


def test_too_little_data_gives_no_guess():
    assert forecast(spans((0, 60), (60, 120)), [], 10, 1, [], at(120)) is None
