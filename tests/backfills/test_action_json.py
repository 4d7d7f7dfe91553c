from datetime import UTC, datetime, timedelta

from backfills.models import Action
from backfills.models.action_json import Creation, stretch_creation

NOW = datetime(2025, 1, 1, tzinfo=UTC)


def test_an_assignment_changes_only_its_own_key():
    action = Action(memory={"newer": {"id": "x"}, "clearing": "marker", "left": [1, 2]})
    earlier_view = action.typed_memory

    action.typed_memory.left = [2]
    earlier_view.clearing = None
    earlier_view.stretch = (2, 2)

    assert action.memory == {"newer": {"id": "x"}, "left": [2], "stretch": [2, 2]}


def test_computed_keys_keep_their_stored_names():
    action = Action()
    action.typed_memory.note_creation(stretch_creation(1, 3), Creation(newest_before=4))
    action.typed_memory.start_clock("outage", NOW)

    assert action.memory == {"stretch 1-3": {"newest_before": 4}, "since outage": "2025-01-01T00:00:00+00:00"}
    assert action.typed_memory.start_clock("outage", NOW + timedelta(hours=1)) == NOW


def test_a_retry_between_stretches_can_be_stopped():
    action = Action()
    assert not action.can_be_stopped

    action.typed_memory.stretch = None

    assert action.memory == {"stretch": None} and action.can_be_stopped


def test_backfills_are_known_from_each_key_that_a_release_noted_them_in():
    stored = {"creation": {"id": 1}, "stretch 1-3": {"id": 2}, "stretch 5-5": {"newest_before": 9}, "previous": 3}
    assert Action(memory=stored | {"created": [4], "newer": {"id": "x"}}).typed_memory.backfill_ids == {1, 2, 3, 4}
