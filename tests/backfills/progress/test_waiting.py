from dataclasses import replace

import pytest

from backfills.progress.wait_evidence import AirflowHealth, OpenTask, Pool, Predecessor, RunAtWork, WaitEvidence
from backfills.progress.waiting import why
from tests.support.records import at

NOW = at(100)
HEALTHY = AirflowHealth({"scheduler": at(99), "triggerer": at(99)}, {"etl": Pool(2, 2), "free": Pool(-1, 9)})
WAITING = WaitEvidence("running", cap=1, not_started=5, quiet_since=at(0), machinery=HEALTHY)
WORKING = OpenTask("load", "running")


def running(*tasks, ordinal=2, before=None, examined=99):
    return RunAtWork(ordinal, at(examined), tasks, before)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"is_paused": True, "dag_is_paused": True}, "backfill_paused"),
        ({"dag_is_stale": True, "import_error": "SyntaxError"}, "import_error"),
        ({"machinery": AirflowHealth({}, {})}, "no_scheduler"),
        ({"running": [running(WORKING)]}, "at_cap"),
        ({"running": [running(WORKING)], "not_started": 0, "is_paused": True}, "finishing"),
        ({"running": [running(WORKING, OpenTask("wait", "deferred"))]}, "at_cap"),
        ({"running": [running(OpenTask("wait", "running", is_sensor=True))]}, "sensor"),
        ({"running": [running(OpenTask("load", "scheduled", "etl"))]}, "pool_full"),
        ({"running": [running(OpenTask("load", "scheduled", "free"))]}, "at_cap"),
        ({"machinery": replace(HEALTHY, ordinary_queued=40)}, "behind_ordinary_runs"),
        ({"running": [running(WORKING)], "machinery": replace(HEALTHY, ordinary_being_served=40)}, "at_cap"),
        ({"running": [running(before=Predecessor("load", "r", "queued", "", 1))]}, "deadlock"),
        ({"running": [running(before=Predecessor("load", "r", "queued", "", 1))], "cap": 2}, "depends_on_past"),
        ({"running": [running(before=Predecessor("load", "scheduled__1", "queued", ""))]}, "depends_on_past"),
        ({"is_ordered": True, "dag_limit_held_by": 1}, "dag_limit"),
        ({"status": "paused", "machinery": AirflowHealth()}, "reading"),
        ({"quiet_since": at(95)}, "moving"),
        ({"is_behind": True}, "reading"),
        ({"is_behind": True, "running": [running(before=Predecessor("load", "r", "queued", "", 1))]}, "reading"),
        ({"is_behind": True, "dag_is_paused": True}, "dag_paused"),
    ],
)
def test_the_cause(fields, cause):
    assert why(replace(WAITING, **fields), NOW).cause == cause


@pytest.mark.parametrize(
    ("fields", "checked", "rest"),
    [
        ({}, "; a scheduler is alive; no crowd of ordinary runs is queued.", ""),
        (
            {"machinery": AirflowHealth(None, None)},
            "; no crowd of ordinary runs is queued.",
            " Not checked: whether a scheduler is alive, for lack of a grant on the table job.",
        ),
        (
            {"machinery": replace(HEALTHY, pools=None, ordinary_queued=None)},
            "; a scheduler is alive.",
            " Not checked: whether ordinary runs are queued ahead of it, which is not read through the API.",
        ),
        ({"is_ordered": True}, "; a scheduler is alive; other runs do not fill the DAG's max_active_runs.", ""),
        (
            {"cap": 3, "running": [running(WORKING), running(OpenTask("load", "up_for_retry"))]},
            "; a scheduler is alive; no crowd of ordinary runs is queued.",
            "",
        ),
    ],
)
def test_with_no_cause_it_says_what_was_checked_and_what_could_not_be(fields, checked, rest):
    wait = why(replace(WAITING, **fields), NOW)

    assert wait.sentence.startswith("No cause is known")
    always = "Checked: the backfill and its DAG are not paused; the DAG imports; it is below its cap"
    assert wait.remedy == f"{always}{checked} Look in the scheduler's log.{rest}"
