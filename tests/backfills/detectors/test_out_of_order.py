import pytest
from hypothesis import given
from hypothesis import strategies as st

from backfills.detectors.out_of_order import detect
from tests.support.records import at, run, whole

NOW = at(1000)


def test_evidence_names_the_jumper_the_time_and_the_wait():
    fault = detect(whole(*[run(queued=298)] * 20, run(start=478)), NOW)

    assert fault.summary == "21 January started ahead of 1-20 January"
    assert fault.evidence == [
        "21 January 2025 started at 2026-05-13 14:07:58 UTC while 1-20 January 2025 had been queued for 3 min."
    ]
    assert fault.facts == {"ordinals": [21], "bypassed_ordinals": list(range(1, 21))}


@pytest.mark.parametrize(
    "first",
    [
        pytest.param(run(start=5, end=6), id="started first"),
        pytest.param(run(start=10), id="started in the same instant"),
        pytest.param(run(queued=20, clear_number=1), id="cleared after the later one started"),
        pytest.param(run(queued=20, start=30), id="marked queued, then started again"),
        pytest.param(run(queued=20, start=5, clear_number=1), id="cleared while running"),
        pytest.param(run(end=30), id="marked successful while queued"),
        pytest.param(run(state="failed"), id="cancelled"),
        pytest.param(run(airflow_backfill_id=8), id="taken over"),
        pytest.param(run(run_after=at(500)), id="not yet due"),
        pytest.param(None, id="skipped"),
    ],
)
def test_look_alikes(first):
    assert detect(whole(first, run(start=10)), NOW) is None


def test_a_race_among_reprocessed_runs_counts():
    fault = detect(whole(run(start=20, clear_number=1), run(start=10, clear_number=1)), NOW)
    assert fault.facts["ordinals"] == [2]


def test_a_jump_stays_on_record_after_its_evidence_is_overwritten():
    earlier = detect(whole(run(), run(start=10)), NOW)
    assert detect(whole(run(start=20), run(queued=30)), NOW, earlier) == earlier


def test_a_new_jump_is_added_to_those_on_record():
    earlier = detect(whole(run(), run(start=10), run(), run()), NOW)
    fault = detect(whole(run(start=20), run(queued=50), run(), run(start=40)), NOW, earlier)

    assert fault.facts == {"ordinals": [2, 4], "bypassed_ordinals": [1, 3]}
    assert len(fault.evidence) == 2


@given(st.lists(st.tuples(st.integers(0, 12), st.none() | st.integers(0, 12)), max_size=12))
def test_the_sweep_agrees_with_comparing_every_pair(times):
    pairs = [
        (i, j)
        for j, (_, started) in enumerate(times, 1)
        for i, (queued, own_start) in enumerate(times, 1)
        if i < j and started is not None and queued < started and (own_start is None or own_start > started)
    ]
    expected = {"ordinals": sorted({j for _, j in pairs}), "bypassed_ordinals": sorted({i for i, _ in pairs})}

    fault = detect(whole(*(run(queued, start) for queued, start in times)), NOW)

    assert (fault and fault.facts) == (expected if pairs else None)
