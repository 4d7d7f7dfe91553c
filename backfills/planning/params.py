"""A DAG's params as the fields of a form: each shown as text, and read back into a run's conf."""

import json
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from backfills.errors import PlainError
from backfills.planning import conf
from backfills.planning.facts import Param, PlanIssue
from backfills.planning.request import Blocked

PREFIX = "param."
MOST_FIELDS = 100
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", type(None): "string"}


class Kind(StrEnum):
    TEXT = "text"
    NUMBER = "number"
    CHOICE = "choice"
    JSON = "json"


def with_fields(params: Mapping[str, Param]) -> dict[str, Param]:
    """Those that get a field, by its name."""
    return {PREFIX + name: param for name, param in list(params.items())[:MOST_FIELDS]}


def types_of(param: Param) -> list[str]:
    """Its JSON types. One that declares none is taken to have that of its default."""
    declared = param.schema.get("type") or _TYPES.get(type(param.default), "object")
    return [str(each) for each in declared] if isinstance(declared, list) else [str(declared)]


def choices_of(param: Param) -> list[Any]:
    if isinstance(listed := param.schema.get("enum"), list):
        values = listed
    else:
        values = [True, False] if set(types_of(param)) - {"null"} == {"boolean"} else []
    return [*[param.default] * (param.default not in values), *values] if values else []


def kind_of(param: Param) -> Kind:
    types = set(types_of(param)) - {"null"}
    if choices_of(param):
        return Kind.CHOICE
    return Kind.TEXT if types == {"string"} else Kind.NUMBER if types <= {"integer", "number"} else Kind.JSON


def text_of(param: Param, value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) and kind_of(param) == Kind.TEXT else json.dumps(value, ensure_ascii=False)


def _value_of(param: Param, text: str) -> Any:
    if kind_of(param) == Kind.TEXT:
        return text if text or "null" not in types_of(param) else None
    try:
        return json.loads(text) if text.strip() else None
    except (ValueError, RecursionError):
        wanted = "a number, such as 12 or 0.5" if kind_of(param) == Kind.NUMBER else 'JSON, such as ["eu", "us"]'
        raise PlainError(f"That must be {wanted}.") from None


def split(params: Mapping[str, Param], conf_text: str) -> dict[str, str]:
    """The text of each field, and as `conf` what is left of the conf. One that cannot be read stays as it is."""
    try:
        given = conf.parse_conf(conf_text)
    except PlainError:
        given = {}
    texts, rest = {}, dict(given)
    for field, param in with_fields(params).items():
        value = given.get(name := field.removeprefix(PREFIX), param.default)
        fits = value in choices_of(param) if choices_of(param) else _value_of(param, text_of(param, value)) == value
        texts[field] = text_of(param, value if fits else param.default)
        if fits:
            rest.pop(name, None)
    is_whole = rest == given
    return texts | {"conf": conf_text if is_whole else json.dumps(rest, indent=2, ensure_ascii=False) * bool(rest)}


def merged(params: Mapping[str, Param], typed: Mapping[str, str]) -> str:
    """The conf with each param whose field differs from its default. Raises Blocked for those that are wrong."""
    raw, changed, blockers = typed.get("conf", ""), {}, []
    try:
        given = conf.parse_conf(raw)
    except PlainError:
        return raw  # Reading the request names the fault.
    for field, param in with_fields(params).items():
        name, default = field.removeprefix(PREFIX), text_of(param, param.default)
        text = typed.get(field, default).replace("\r\n", "\n")
        if text == default:
            continue
        try:
            changed[name] = _value_of(param, text)
            if name in given and given[name] != changed[name]:
                raise PlainError(f"The JSON below gives {name} another value. Keep one of the two.")
            if violations := conf.violations({name: changed[name]}, {name: param}):
                raise PlainError(violations[0])
        except PlainError as error:
            blockers.append(PlanIssue("bad_conf", field, str(error)))
    if blockers:
        raise Blocked(*blockers)
    return json.dumps(given | changed, ensure_ascii=False) if changed else raw
