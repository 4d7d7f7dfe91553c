import json

import pytest

from backfills.progress.failures import fold
from scheduler.airflow.api.logs import error_line


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("missing s3://lake/2025-01-02/part", "missing s3://lake/2025-03-09/part"),
        ("table events_20250102 at 2025-01-02T03:00:00+00:00", "table events_20241231 at 2024-12-31 04:00:00Z"),
        ("year=2025/month=1/day=2", "year=2024/month=11/day=30"),
        ("job 0b1f3c2e-7349-74b3-ab3f-9dea5b0015a5 row 7", "job 01a2abb2-0000-74b3-ab3f-9dea5b0015ff row 12"),
        ("timed out after 30.1 s (0x7f3a9c20)", "timed out after 31.72 s (0x7f3b0d10)"),
    ],
)
def test_like_errors_fold_together(first, second):
    assert fold(first) == fold(second)


def test_unlike_errors_stay_apart():
    assert fold("HTTP 404") != fold("HTTP 500")


def test_the_error_line_is_the_last_exception():
    entries = [
        {"level": "error", "event": "first", "error_detail": [{"exc_type": "OSError", "exc_value": "early"}]},
        {"level": "error", "error_detail": [{"exc_type": "ValueError", "exc_value": "\x1b[31mbad\x00\nmore"}]},
        {"level": "error", "event": "Task failed"},
    ]
    assert error_line(['cut short"}', "[]", *map(json.dumps, entries)]) == "ValueError: bad"
    assert error_line(map(json.dumps, entries[2:])) == "Task failed"
    assert error_line([]) == "No error line in its log"
