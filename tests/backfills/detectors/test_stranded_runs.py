import pytest

from backfills.detectors.stranded_runs import detect
from tests.support.records import DAG, at, event, run, whole

NOW = at(1000)
FINISHED = run(start=5, end=10)


def test_runs_of_a_cancelled_backfill_never_start():
    cancel = event("cancelled", 19, dag_id="", airflow_backfill_id=7)
    backfill = whole(FINISHED, run(queued=30, clear_number=1), completed=20, is_paused=True, events=[cancel])

    fault = detect(backfill, NOW)

    assert (fault.severity, fault.summary) == ("critical", "1 queued run will never start")
    assert fault.facts == {"ordinals": [2], "will_start": False}
    assert "was cancelled at 2026-05-13 14:00:20 UTC" in fault.evidence[0]


def test_a_refused_cancel_is_not_told_as_the_cause():
    refused = event("cancelled", 40, dag_id="", airflow_backfill_id=7)
    fault = detect(whole(run(queued=30), completed=20, is_paused=True, events=[refused]), NOW)
    assert "closed while paused" in fault.evidence[0]


def test_an_early_closing_is_a_warning_that_says_the_runs_move():
    fault = detect(whole(run(start=130), run(), completed=120), NOW)

    assert (fault.severity, fault.facts) == ("warning", {"ordinals": [2], "will_start": True})
    assert fault.summary == "Closed early with 1 run queued; the runs are still moving"


def test_an_early_closing_on_a_paused_dag_does_not_claim_movement():
    fault = detect(whole(run(), completed=120, dag=DAG._replace(is_paused=True)), NOW)
    assert fault.summary.endswith("they will start once the DAG is unpaused")


@pytest.mark.parametrize(
    "backfill",
    [
        pytest.param(whole(run(queued=130), run(queued=131), completed=120), id="all created after the closing"),
        pytest.param(
            whole(run(119, clear_number=1), run(121, clear_number=1), completed=120, reprocess="completed"),
            id="reprocessing, closed half way through its creation",
        ),
        pytest.param(
            whole(run(130, clear_number=1), completed=120, reprocess="failed"),
            id="reprocessing, closed before its first run",
        ),
        pytest.param(
            whole(run(130, clear_number=1), completed=120, reprocess="failed", events=[event("cleared", 900)]),
            id="the same, and someone later cleared other tasks",
        ),
        pytest.param(whole(FINISHED, run(21), run(22), completed=20), id="the scheduler caught up on SQLite"),
    ],
)
def test_ways_of_closing_early(backfill):
    assert detect(backfill, NOW).facts["will_start"] is True


@pytest.mark.parametrize(
    "backfill",
    [
        pytest.param(whole(run(), is_paused=True), id="paused"),
        pytest.param(whole(run(), dag=DAG._replace(is_paused=True)), id="DAG paused"),
        pytest.param(whole(FINISHED, run(state="failed"), completed=20, is_paused=True), id="cancelled"),
        pytest.param(whole(FINISHED, run(30, clear_number=1), completed=20), id="cleared after finishing"),
        pytest.param(whole(run(30, clear_number=1), completed=20), id="its only run cleared"),
        pytest.param(whole(FINISHED, run(30, was_scheduled=True), completed=20), id="marked queued"),
        pytest.param(whole(run(30), FINISHED, completed=20), id="first run marked queued, nothing logged"),
        pytest.param(
            whole(FINISHED, run(30), completed=20, events=[event("marked", 30, run_id="run-2", state="queued")]),
            id="marked successful, then queued",
        ),
        pytest.param(
            whole(run(30, clear_number=2), completed=20, reprocess="completed", events=[event("cleared", 30)]),
            id="every run of a reprocessing backfill cleared",
        ),
        pytest.param(
            whole(run(9000, clear_number=2), completed=20, reprocess="completed"),
            id="the same hours later, with the log purged",
        ),
        pytest.param(whole(run(30, airflow_backfill_id=8), completed=20, is_paused=True), id="taken over"),
    ],
)
def test_look_alikes(backfill):
    assert detect(backfill, NOW) is None
