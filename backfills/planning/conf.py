"""A run's conf: reading it, and checking it against the DAG's params."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from jsonschema import FormatChecker, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from backfills.errors import PlainError
from backfills.planning.facts import Param

LONGEST_CONF = 100_000
DEEPEST_CONF = 100
_TOO_DEEP = f"Conf is nested too deeply; the limit is {DEEPEST_CONF} levels."


def parse_conf(typed: str) -> dict[str, Any]:
    text = typed.lstrip("\ufeff").rstrip()
    if not text:
        return {}
    if len(text) > LONGEST_CONF:
        raise PlainError(f"Conf is {len(text):,} characters long; the limit is {LONGEST_CONF:,}.")
    try:
        conf = json.loads(text, object_pairs_hook=_no_repeats, parse_constant=_refuse, parse_float=_finite)
        stored = json.dumps(conf, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise PlainError(_explain(text, error)) from None
    except RecursionError:
        raise PlainError(_TOO_DEEP) from None
    except ValueError:
        raise PlainError("Conf holds a number or character that is out of range.") from None
    if _is_deeper(conf, DEEPEST_CONF):
        raise PlainError(_TOO_DEEP)
    if not isinstance(conf, dict):
        raise PlainError('Conf must be a JSON object, such as {"region": "eu"}.')
    if re.search(rb"(?<!\\)(\\\\)*\\u0000", stored):
        raise PlainError("Conf holds a NUL character, which Airflow's database cannot store.")
    return conf


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    return levels == 0 or any(
        _is_deeper(each, levels - 1) for each in (value.values() if isinstance(value, dict) else value)
    )


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise PlainError(f"Conf has the key {key!r} twice.")
        found[key] = value
    return found


def _refuse(word: str) -> NoReturn:
    raise PlainError(f"Conf holds {word}, which is not a JSON number.")


def _finite(text: str) -> float:
    return float(text) if math.isfinite(float(text)) else _refuse(text)


def _explain(text: str, error: json.JSONDecodeError) -> str:
    spot, problem = error.pos, error.msg.lower().removesuffix(" at").removesuffix(" starting")
    before, rest = text[:spot].rstrip(), text[spot:]
    curly = re.compile("[“”„‘’]")
    if curly.match(rest) or ("unterminated" in problem and curly.search(rest)):
        found = curly.search(text, spot)
        spot, problem = found.start() if found else spot, 'a curly quote; use a straight one (")'
    elif before.endswith(",") and rest[:1] in ("}", "]"):
        spot, problem = len(before) - 1, "a trailing comma; remove it"
    elif "trailing comma" in problem:
        problem = "a trailing comma; remove it"
    elif rest.startswith("'"):
        problem = 'a single quote; JSON needs double ones (")'
    elif word := re.match("True|False|None", rest):
        problem = f"Python's {word[0]}; JSON has true, false and null"
    line, column = text.count("\n", 0, spot) + 1, spot - text.rfind("\n", 0, spot)
    near = " ".join(text[max(spot - 12, 0) : spot + 12].split())
    return f"Conf, line {line}, column {column}, near {near}: {problem}."


def defaults(params: Mapping[str, Param]) -> dict[str, Any]:
    return {name: param.default for name, param in params.items()}


def violations(conf: Mapping[str, Any], params: Mapping[str, Param]) -> list[str]:
    found = []
    for name, param in params.items():
        validator = validator_for(param.schema)
        try:
            validator.check_schema(param.schema)
            # With an empty registry, a $ref to a URL is not fetched.
            checker = validator(param.schema, format_checker=FormatChecker(), registry=Registry())
            error = best_match(checker.iter_errors(conf.get(name, param.default)))
        except (SchemaError, Unresolvable):
            continue  # Airflow's own check still applies.
        if error and name in conf:
            found.append(f"Param {name}: {error.message[:300]}.")
        elif error:
            found.append(f"Param {name} has no usable default, so conf must set it.")
    return found
