"""What we rely on Airflow's API to do. The fake and a real Airflow both run these.

A subclass provides `client`, and `dag_id` of a paused daily DAG. Each test uses dates of its own.
"""

from dataclasses import replace
from datetime import timedelta

import pytest

from backfills.linking.ends import End
from backfills.planning.facts import Period
from scheduler.airflow.api import linking, permissions, setups
from scheduler.airflow.api.calls import clear_tasks_call
from scheduler.airflow.api.client import CreateBackfill
from scheduler.airflow.api.rest import ApiError
from scheduler.airflow.api.tasks import Tasks
from tests.support.fake_airflow import day


def status_of(call, *arguments):
    with pytest.raises(ApiError) as raised:
        call(*arguments)
    return raised.value.status


class Contract:
    def test_what_is_not_there(self, client, dag_id):
        assert client.dag("no_such_dag") is None
        assert client.run(dag_id, "no such run") is None
        assert status_of(client.backfill, 999_999) == 404

    def test_trying_an_admins_rights_finds_none_missing_and_changes_nothing(self, client, dag_id):
        release = client.dag(dag_id).airflow_version
        rights = permissions.wanted(reads_log=True, writes=True, release=release)
        before = client.runs(dag_id), client.backfills(dag_id)
        assert permissions.lacking(client.api, rights, dag_id) == {}
        assert (client.runs(dag_id), client.backfills(dag_id)) == before

    def test_the_dag(self, client, dag_id):
        dag = client.dag(dag_id)
        assert (dag.is_paused, dag.is_periodic, dag.schedule, dag.airflow_version[0]) == (True, True, "0 0 * * *", 3)
        assert [task.task_id for task in client.tasks(dag_id)] == ["load"]

    def test_the_default_pool_is_always_listed(self, client):
        assert client.pools()["default_pool"].slots == 128

    def test_a_run_id_or_a_date_is_taken_once(self, client, dag_id):
        run = client.trigger(dag_id, "ours+1", Period(day(1)), {"a": 1})

        assert (run.state, run.run_type, run.logical_date, run.conf) == ("queued", "manual", day(1), {"a": 1})
        assert status_of(client.trigger, dag_id, "ours+1", Period(day(2)), {}) == 409
        assert status_of(client.trigger, dag_id, "other", Period(day(1)), {}) == 409
        assert client.run(dag_id, "ours+1") == run

    def test_a_runs_note_names_the_person_and_keeps_what_others_wrote(self, client, dag_id, monkeypatch):
        monkeypatch.setattr(client.api, "person", "ada")
        run = client.trigger(dag_id, "noted", Period(day(7)), {})
        assert run.note == "Triggered by ada through backfillwatch."

        monkeypatch.setattr(client.api, "person", "bo")
        client.sign(dag_id, run._replace(note=f"Keep this.\n{run.note}"), "Cleared")

        signed = client.run(dag_id, "noted")
        assert (signed.note, signed.state) == ("Keep this.\nCleared by bo through backfillwatch.", "queued")

    def test_a_clear_moves_queued_at_and_forgets_the_end(self, client, dag_id):
        client.trigger(dag_id, "to_clear", Period(day(3)), {})
        marked = client.mark(dag_id, "to_clear", "failed")
        assert (marked.state, marked.start_date) == ("failed", None) and marked.end_date

        cleared = client.clear(dag_id, "to_clear")

        assert (cleared.state, cleared.end_date) == ("queued", None)
        assert cleared.queued_at > marked.queued_at

    def test_a_run_that_has_not_started_has_no_place_among_the_starts(self, client, dag_id):
        client.trigger(dag_id, "never_started", Period(day(4)), {})
        path = f"/dags/{dag_id}/dagRuns"
        by_start = {"order_by": "start_date", "start_date_lte": (client.api.now() - timedelta(minutes=1)).isoformat()}

        assert client.api.call("GET", path, params=by_start)["dag_runs"] == []
        newest = client.api.call("GET", path, params={"order_by": "-id", "limit": 1})["dag_runs"]
        assert [row["dag_run_id"] for row in newest] == ["never_started"]

    def test_a_dry_run_lists_only_what_would_run(self, client, dag_id):
        for number, state in ((11, "success"), (12, "failed"), (13, None)):
            client.trigger(dag_id, f"day_{number}", Period(day(number)), {})
            if state:
                client.mark(dag_id, f"day_{number}", state)

        def listed(reprocess):
            return [period.date.day for period in client.dry_run(CreateBackfill(dag_id, day(11), day(14), reprocess))]

        assert [listed(each) for each in ("none", "failed", "completed")] == [[14], [12, 14], [11, 12, 14]]

    def test_ordinals_are_listed_from_3_4_on(self, client, dag_id):
        client.trigger(dag_id, "in_the_way", Period(day(22)), {})
        number = client.create_backfill(CreateBackfill(dag_id, day(21), day(22), "none", is_reversed=True)).airflow_id
        listed = client.find(f"/backfills/{number}/dag_runs?order_by=sort_ordinal")
        if not client.backfill(number).is_closed:
            client.control_backfill(number, "cancel")

        if client.dag(dag_id).airflow_version < (3, 4):
            assert listed is None
        else:
            names = ("backfill_id", "sort_ordinal", "exception_reason", "dag_run_id")
            assert [[link[name] for name in names] for link in listed["backfill_dag_runs"]] == [
                [number, 1, "in flight", None],
                [number, 2, None, client.runs(dag_id, day(21), day(21))[0].run_id],
            ]

    def test_a_backfill_from_creation_to_cancel(self, client, dag_id):
        # Before 3.3, Airflow closes a backfill that its sweep meets during creation. Other dates are then tried.
        for start in (101, -129, -259):
            first, last = day(start), day(start + 129)
            order = CreateBackfill(dag_id, first, last, "none", cap=2)
            created = client.create_backfill(order)
            if not client.backfill(created.airflow_id).is_closed:
                break

        assert client.backfills(dag_id)[-1] == created
        assert (created.first, created.last, created.cap, created.is_closed) == (first, last, 2, False)
        assert len(client.runs(dag_id, first, last, states=["queued"])) == 130
        assert status_of(client.create_backfill, order) == 409
        by_date = sorted(client.runs(dag_id, first, last), key=lambda run: run.logical_date)
        assert by_date == sorted(by_date, key=lambda run: run.queued_at)

        client.control_backfill(created.airflow_id, "cancel")

        cancelled = client.backfill(created.airflow_id)
        assert cancelled.is_paused and cancelled.is_closed
        assert {(run.state, run.end_date) for run in client.runs(dag_id, first, last)} == {("failed", None)}
        assert status_of(client.control_backfill, created.airflow_id, "resume") == 409


class ContractOfTasks:
    """`dag_id` is of a paused DAG: up (a setup) >> extract >> transform >> down (its teardown)."""

    def states(self, client, dag_id, run_id):
        tasks = Tasks(client).task_states([(dag_id, run_id)])[dag_id, run_id]
        return {task.task_id: task.state for task in tasks}

    def empty_run(self, client, dag_id, number):
        run = client.trigger(dag_id, f"day_{number}", Period(day(number)), {})
        client.skip_task(dag_id, run.run_id, "down", -1)
        return client.mark(dag_id, run.run_id, "failed")

    def test_failing_a_run_skips_its_tasks_but_waits_for_a_teardown(self, client, dag_id):
        client.trigger(dag_id, "held_open", Period(day(1)), {})

        assert client.mark(dag_id, "held_open", "failed").state == "queued"
        skipped = dict.fromkeys(["up", "extract", "transform"], "skipped")
        assert self.states(client, dag_id, "held_open") == skipped | {"down": ""}
        assert self.empty_run(client, dag_id, 2).state == "failed"

    def test_what_a_clear_brings_along(self, client, dag_id):
        run = self.empty_run(client, dag_id, 3)

        def cleared(task_id, **options):
            found = client.cleared_by(clear_tasks_call(dag_id, run.run_id, [(task_id, -1)], **options))
            return {task_id for task_id, _ in found.get((dag_id, run.run_id), ())}

        alone = [cleared("extract"), cleared("up"), cleared("down")]
        if client.dag(dag_id).clears_bring_setups:
            assert alone == [{"up", "extract", "down"}, {"up", "down"}, {"down"}]
        else:
            assert alone == [{"extract"}, {"up"}, {"down"}]
        assert cleared("extract", downstream=True) == {"up", "extract", "transform", "down"}
        assert cleared("transform", upstream=True) == {"up", "extract", "transform", "down"}
        assert cleared("transform", downstream=True) == {"up", "transform", "down"}
        assert cleared("no_such_task") == set()
        assert client.run(dag_id, run.run_id) == run

    def test_a_clear_of_tasks_queues_the_run_and_leaves_the_others(self, client, dag_id):
        run = self.empty_run(client, dag_id, 4)
        dag = setups.with_setups(client, replace(client.dag(dag_id), tasks=client.tasks(dag_id)))

        client.send(clear_tasks_call(dag_id, run.run_id, setups.to_name(dag, [("transform", -1)])))

        cleared = client.run(dag_id, run.run_id)
        assert (cleared.state, cleared.end_date) == ("queued", None) and cleared.queued_at > run.queued_at
        assert self.states(client, dag_id, run.run_id) == {"up": "", "extract": "skipped", "transform": "", "down": ""}

    def test_a_run_that_is_marked_queued_keeps_its_tasks(self, client, dag_id):
        run = self.empty_run(client, dag_id, 5)

        assert client.mark(dag_id, run.run_id, "queued").queued_at > run.queued_at
        assert set(self.states(client, dag_id, run.run_id).values()) == {"skipped"}


def check_what_a_sensor_shows(client, dag_id, task_id, target, inputs_by_date):
    """For a sensor that has succeeded on just these dates, oldest first."""
    tries = linking.past_tries(client, dag_id, task_id, 8)

    assert sorted(each.logical_date for each in tries) == list(inputs_by_date)
    for each in (tries[0], tries[0]._replace(rendered={})):
        shown = linking.shown_by(client, dag_id, End("sensor", task_id), each)
        assert (shown.target, len(shown.target_tasks), each.map_index) == (target, 1, -1)
    assert {
        each.logical_date: linking.looked_for(client, dag_id, task_id, each, target) for each in tries
    } == inputs_by_date
    assert ("sensor", task_id) in [end[:2] for end in linking.ends_of(client, dag_id, client.tasks(dag_id))]
    assert len(client.runs(dag_id, ended_since=day(1))) > len(client.runs(dag_id, ended_since=day(36_500))) == 0
