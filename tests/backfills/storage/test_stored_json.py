from pydantic import Field

from backfills.storage.stored_json import StoredJson


class Inner(StoredJson):
    size: int = 0


class Outer(StoredJson):
    count: int = 1
    spaced: str | None = Field(default=None, alias="with space")
    inner: Inner | None = None


def test_missing_keys_read_as_defaults_and_stay_missing():
    for stored in ({}, None):
        read = Outer.from_stored(stored)
        assert (read.count, read.inner, read.to_stored()) == (1, None, {})


def test_unknown_keys_are_written_back_at_every_depth():
    stored = {"with space": None, "newer": [1], "inner": {"size": 2, "newer": {"a": None}}}
    read = Outer.from_stored(stored)
    read.count = 1
    assert read.to_stored() == stored | {"count": 1}
