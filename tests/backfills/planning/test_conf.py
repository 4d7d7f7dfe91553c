import pytest

from backfills.errors import PlainError
from backfills.planning.conf import parse_conf, violations
from backfills.planning.facts import Param


@pytest.mark.parametrize(
    ("typed", "told"),
    [
        ('{\n  “region”: "eu"\n}', "line 2, column 3.*curly quote"),
        ('{"region": "eu”}', "line 1, column 15.*curly quote"),
        ('{\n  "region": "eu",\n}', "line 2, column 17.*trailing comma"),
        ('{"a": [1, 2, ]}', "column 12.*trailing comma"),
        ("{'region': 1}", "column 2.*single quote"),
        ('{"full": True}', "column 10.*Python's True"),
        ('{"a": 1, "a": 2}', "'a' twice"),
        ('{"a": NaN}', "not a JSON number"),
        ('{"a": 1e999}', "not a JSON number"),
        ('{"a": "\\u0000"}', "NUL"),
        ("[1]", "must be a JSON object"),
        ("[" * 50_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_pointed_at(typed, told):
    with pytest.raises(PlainError, match=told):
        parse_conf(typed)


def test_curly_quotes_inside_a_value_are_just_text():
    assert parse_conf('{"title": "“Q1”"}') == {"title": "“Q1”"}


def test_params_are_checked_with_their_defaults():
    params = {"size": Param(1, {"type": "integer"}), "region": Param(None, {"type": "string"})}

    assert violations({"region": "eu"}, params) == []
    assert violations({"size": "big"}, params) == [
        "Param size: 'big' is not of type 'integer'.",
        "Param region has no usable default, so conf must set it.",
    ]


@pytest.mark.parametrize("levels", [101, 900, 40_000])
def test_nesting_past_the_limit_is_refused(levels):
    def nested(depth):
        return '{"a": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert parse_conf(nested(100))
    with pytest.raises(PlainError, match="the limit is 100 levels"):
        parse_conf(nested(levels))
