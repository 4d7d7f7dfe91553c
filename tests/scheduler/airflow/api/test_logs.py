import json

import pytest

from scheduler.airflow.api import logs
from tests.support.fake_airflow import day


def log(*entries):
    return ["not JSON", "[]", *(json.dumps({"event": each} if isinstance(each, str) else each) for each in entries)]


def raised(text):
    return {"event": "Task failed", "level": "error", "error_detail": [{"exc_type": "Oops", "exc_value": text}]}


@pytest.mark.parametrize(
    ("entries", "line"),
    [
        ([raised("caught"), {"signal_name": "SIGKILL"}], "Its process was killed by SIGKILL, most likely for lack"),
        ([{"signal_name": "SIGTERM"}], "Its process was killed by SIGTERM"),
        ([raised("timed out"), {"signal_name": "SIGTERM"}], "Oops: timed out"),
        ([raised("The command returned a non-zero exit code 137.")], "Its command was killed by SIGKILL"),
        ([raised("The command returned a non-zero exit code 1370.")], "Oops: The command"),
    ],
)
def test_a_kill_is_named(entries, line):
    assert logs.error_line(log(*entries)).startswith(line)


def test_the_end_of_a_log_is_printable_and_bounded():
    ending = logs.ending(log(*map(str, range(99)), "::group::Post", "a\x00\x1b[31mb" + "c" * 999, raised("one\ntwo")))

    assert len(ending) == logs.LINES_OF_THE_END and ending[-3:] == ["ERROR Task failed", "Oops: one", "two"]
    assert ending[-4] == "ab" + "c" * 298


@pytest.mark.parametrize(
    "target", ["tasks ['a', 'b'] in dag staging", "task_group 'g' in dag 'staging'", "DAG 'staging'"]
)
def test_what_a_sensor_waits_for(target):
    poke = f"Poking for {target} on 2025-01-01T01:00:00+01:00,2025-01-02T00:00:00+00:00 ... "
    assert logs.awaited(log(poke, "Rescheduling")) == ("staging", [day(1), day(2)])


def test_a_log_that_names_no_date():
    assert logs.awaited(log("Pausing task as DEFERRED.")) is logs.awaited(log("Poking for DAG 'a' on then")) is None
