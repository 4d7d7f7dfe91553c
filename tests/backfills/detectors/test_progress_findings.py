"""stalled, cap_exceeded, conf_drift and missing_runs, each with its look-alikes."""

from dataclasses import replace
from datetime import timedelta

import pytest

from backfills.detectors import cap_exceeded, conf_drift, missing_runs, stalled
from backfills.planning.timetable import Timetable
from tests.support.records import DAG, FIRST_DAY, START, at, event, run, whole

HOUR = 3600
DONE = run(start=10, end=70)


class TestStalled:
    def test_nothing_starts(self):
        fault = stalled.detect(whole(DONE, run()), at(HOUR))
        assert fault.summary == "No progress for over 15 min"
        assert "since 2026-05-13 14:01:10 UTC" in fault.evidence[0]

    def test_a_running_run_is_judged_by_the_usual_time(self):
        slow = replace(whole(run(start=0)), history=[HOUR] * 5)
        assert stalled.detect(slow, at(3 * HOUR)) is None
        assert stalled.detect(slow, at(4 * HOUR)).evidence[1] == "A run of this DAG usually takes 60 min."

    @pytest.mark.parametrize(
        "backfill",
        [
            pytest.param(whole(DONE, run(), is_paused=True), id="paused"),
            pytest.param(whole(DONE, run(), dag=DAG._replace(is_paused=True)), id="DAG paused"),
            pytest.param(whole(DONE, run(), events=[event("dag_resumed", HOUR - 60)]), id="DAG just unpaused"),
            pytest.param(
                whole(DONE, run(), events=[event("resumed", HOUR - 60, airflow_backfill_id=7)]), id="just resumed"
            ),
            pytest.param(whole(DONE, run(HOUR - 60, clear_number=1)), id="just cleared"),
            pytest.param(whole(run(start=0)), id="a first run, whose length nobody knows"),
            pytest.param(whole(DONE), id="finished"),
        ],
    )
    def test_look_alikes(self, backfill):
        assert stalled.detect(backfill, at(HOUR)) is None


class TestCapExceeded:
    def test_it_names_the_runs_and_stays_on_record(self):
        fault = cap_exceeded.detect(whole(DONE, run(start=80), run(start=90)), at(100))

        assert (fault.summary, fault.facts["ordinals"]) == ("2 runs ran at once, over its cap of 1", [2, 3])
        assert cap_exceeded.detect(whole(DONE, run(), run()), at(200), fault) == fault

    @pytest.mark.parametrize(
        "backfill",
        [
            pytest.param(whole(DONE, run(start=70)), id="one starts as the other ends"),
            pytest.param(whole(DONE, run(start=20), max_active_runs=2), id="within the cap"),
            pytest.param(whole(DONE, run(start=20, airflow_backfill_id=8)), id="taken over"),
            pytest.param(whole(run(end=60), run(start=20)), id="marked while queued"),
            pytest.param(whole(DONE, run(start=20), events=[event("marked", 70, run_id="run-1")]), id="marked later"),
        ],
    )
    def test_look_alikes(self, backfill):
        assert cap_exceeded.detect(backfill, at(100)) is None


class TestConfDrift:
    def detect(self, conf, *runs):
        return conf_drift.detect(whole(*runs, conf=conf), at(100))

    def test_it_names_the_key_but_no_value(self):
        fault = self.detect('{"token": "new"}', run(), run(clear_number=1, rerun_conf='{"token": "old"}'))

        assert (fault.summary, fault.facts) == ("1 re-run kept the old conf", {"ordinals": [2]})
        assert "token" in fault.evidence[1] and "old" not in fault.evidence[1]

    @pytest.mark.parametrize(
        ("conf", "rerun_conf"),
        [('{"a": 1, "b": 2}', '{"b":2,"a":1}'), ('{"a": 1}', '{"a": 1, "b": 2}'), ("{}", '{"a": 1}'), ("null", "{}")],
    )
    def test_look_alikes(self, conf, rerun_conf):
        assert self.detect(conf, run(clear_number=1, rerun_conf=rerun_conf)) is None


class TestMissingRuns:
    def detect(self, backfill, cron="0 0 * * *", now=HOUR):
        expectation = missing_runs.expectation(backfill.backfill, cron and Timetable(cron))
        return missing_runs.detect(replace(backfill, expectation=expectation), at(now))

    def test_it_counts_and_names_the_missing_dates(self):
        fault = self.detect(whole(*[run()] * 8))

        assert fault.summary == "Only 8 of its 10 dates were created"
        assert fault.evidence[0].endswith("2025-01-09 00:00:00 UTC to 2025-01-10 00:00:00 UTC.")

    def test_look_alikes(self):
        eight = whole(*[run()] * 8)
        days_before_the_request = (START - FIRST_DAY).days + 1

        assert self.detect(whole(*[run()] * 8, None, None)) is None  # Skipped dates count.
        assert self.detect(eight, now=10) is None  # Still being created.
        assert self.detect(eight, cron=None) is None  # No timetable for that time.
        assert self.detect(eight, cron="0 1,13 * * *") is None  # Its dates are not this timetable's.
        assert self.detect(whole()) is None  # An orphan.
        assert self.detect(whole(*[run()] * days_before_the_request, to_date=START + timedelta(days=30))) is None
