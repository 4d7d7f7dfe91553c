import json

import pytest

from backfills.planning import params
from backfills.planning.facts import Param
from backfills.planning.request import Blocked

PARAMS = {
    "region": Param("eu", {"enum": ["eu", "us"]}),
    "limit": Param(10, {"type": "integer", "minimum": 1}),
    "full": Param(False, {}),
    "label": Param(None, {"type": ["null", "string"]}),
    "code": Param("007", {}),
    "shops": Param(["a"], {"type": "array"}),
}


def merged(conf="", **fields):
    return params.merged(PARAMS, {"conf": conf} | {f"param.{name}": text for name, text in fields.items()})


def test_each_param_gets_the_kind_of_field_that_fits():
    kinds = [params.kind_of(each) for each in PARAMS.values()]
    assert kinds == ["choice", "number", "choice", "text", "text", "json"]


def test_only_what_differs_from_its_default_goes_into_the_conf():
    assert params.merged(PARAMS, params.split(PARAMS, "")) == ""
    conf = merged('{"other": 1}', region='"us"', limit=" 5 ", full="true", label="", code="008", shops='["a"]')
    assert json.loads(conf) == {"other": 1, "region": "us", "limit": 5, "full": True, "code": "008"}


@pytest.mark.parametrize(
    "conf", [{"region": "us", "other": [1]}, {"code": "true", "label": "x"}, {"region": "mars"}, {"code": 8}]
)
def test_a_conf_comes_back_from_the_fields_as_it_was(conf):
    assert json.loads(params.merged(PARAMS, params.split(PARAMS, json.dumps(conf)))) == conf


@pytest.mark.parametrize(
    ("conf", "field", "text", "told"),
    [
        ("", "limit", "1,000", "must be a number"),
        ("", "limit", "0", "less than the minimum of 1"),
        ("", "shops", "a, b", "must be JSON"),
        ('{"limit": 3}', "limit", "4", "gives limit another value"),
    ],
)
def test_a_wrong_value_is_told_at_its_field(conf, field, text, told):
    with pytest.raises(Blocked, match=told) as blocked:
        merged(conf, **{field: text})
    assert [each.field for each in blocked.value.blockers] == [f"param.{field}"]
