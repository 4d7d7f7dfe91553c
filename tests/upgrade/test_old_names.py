"""Every public function, class and method of a release still imports from its old path, with its old arguments."""

import inspect
import subprocess
import sys
from functools import cached_property, reduce
from importlib import import_module
from pathlib import Path

import pytest
from celery import Task

from backfills import old_names

ROOT = Path(__file__).parents[2]
RELEASED = [line for file in ROOT.glob("tests/fixtures/names-*.txt") for line in file.read_text().splitlines()]

pytestmark = pytest.mark.filterwarnings("ignore:.* is now :DeprecationWarning")


def fault_of(line):
    name, *words = line.split()
    module, _, path = name.partition(":")
    found = reduce(getattr, path.split("."), import_module(module))
    if (inspect.isclass(found) and not words) or isinstance(found, property | cached_property) or not callable(found):
        return None
    signature = inspect.signature(found.run if isinstance(found, Task) else found)
    own = [None] * (next(iter(signature.parameters), "") == "self")
    positional, _, keywords = (part.split() for part in " ".join(words).partition("*"))
    order = [each for each in signature.parameters if each != "self"][: len(positional)]
    takes_any = any(each.kind == each.VAR_POSITIONAL for each in signature.parameters.values())
    if not (takes_any and inspect.isclass(found)) and order != [word.rstrip("=") for word in positional]:
        return f"{line} is now {signature}"
    try:
        signature.bind(*own, *positional, **{word.rstrip("="): None for word in keywords})
        signature.bind(*own, **{word: None for word in (*positional, *keywords) if not word.endswith("=")})
    except TypeError as error:
        return f"{line}: {error}"
    return None


def test_each_released_name_takes_its_old_arguments():
    assert len(RELEASED) > 800
    assert list(filter(None, map(fault_of, RELEASED))) == []


def test_each_line_of_the_table_leads_somewhere():
    for old, new in old_names.MOVED.items():
        module, _, name = new.partition(":")
        assert module not in old_names.MOVED
        assert (name or old.partition(":")[2] or "__file__") in vars(import_module(module))


def test_an_old_name_is_the_new_thing_and_warns_at_its_user():
    from backfills import status
    from backfills.progress.status import Status

    with pytest.warns(DeprecationWarning, match="status.Status is now backfills.progress.status.Status") as warned:
        assert status.Status is Status
    assert warned[0].filename == __file__


def test_setting_an_old_name_sets_the_new_one(monkeypatch):
    from scheduler.loops import mirror

    monkeypatch.setattr("scheduler.airflow.rest.PAGE_SIZE", 7)
    monkeypatch.setattr(mirror, "FEW_RUNS", 8)

    assert (import_module("scheduler.airflow.api.rest").PAGE_SIZE, mirror.loop.FEW_RUNS) == (7, 8)
    monkeypatch.undo()
    assert (import_module("scheduler.airflow.api.rest").PAGE_SIZE, mirror.loop.FEW_RUNS) == (100, 2000)


def test_a_name_that_never_was_is_an_error():
    with pytest.raises(ImportError):
        from backfills.status import Nothing  # noqa: F401


def test_an_old_path_may_be_a_programs_first_import():
    code = "from scheduler.airflow.api_reader import rows; print(rows.run.__module__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "scheduler.airflow.api.rows\n"
