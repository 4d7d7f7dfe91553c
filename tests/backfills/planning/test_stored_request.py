import json
from datetime import UTC, datetime

import pytest

from backfills.models import Plan
from backfills.planning.request import parse_request
from backfills.planning.stored_request import StoredRequest

NOW = datetime(2026, 1, 1, tzinfo=UTC)
RANGE = {"dag": "orders", "from_date": "2025-01-01", "to_date": "2025-01-05"}
LIST = {"dag": "orders", "mode": "ordered", "dates": "day,why\n2025-03-09,late\n2025-03-11 02:30,wrong"}


@pytest.mark.parametrize(
    "typed",
    [
        RANGE | {"zone": "UTC+05:30", "conf": '{"a": [1, 2.5, null, "é"]}', "run_on_latest": "no"},
        LIST | {"zone": "America/New_York", "direction": "reverse", "stop_after_failures": "0", "note": "n"},
    ],
)
def test_a_plan_keeps_its_meaning_whatever_its_text_would_be_read_as(typed, monkeypatch):
    request = parse_request(typed, NOW)
    stored = json.loads(json.dumps(StoredRequest.of(request).to_stored())) | {"of a later release": 1}
    monkeypatch.delattr("backfills.models.plan.parse_request")

    assert Plan(typed=typed, stored_request=stored).request == request


def test_a_plan_without_one_is_read_from_its_text():
    assert Plan(typed=RANGE, created_at=NOW).request == parse_request(RANGE, NOW)
