"""Two workers and beat, on PostgreSQL and Redis, while something breaks. docs/faults.md has the promises."""

import re
from collections import defaultdict

import psycopg
import pytest
import redis

from scheduler.pool import base
from tests.faults.proxies import Gateway, Relay
from tests.faults.stack import CREATE, TRIGGER, WORKERS
from tests.support.fake_airflow import FakeAirflow
from tests.support.waiting import wait_for

pytestmark = pytest.mark.servers

SILENCE_OUTAGES = """
    INSERT INTO backfills_silence (dag_pattern, dag_tag, dag_owner, kinds, reason, created_by, created_at, expires_at)
    VALUES ('', '', '', '["deployment_unreadable"]', 'Planned', 'admin', now(), now() + '1 hour')
"""
LAB_ORDERED = """
    SELECT 1 FROM backfills_backfill JOIN backfills_deployment d ON d.id = deployment_id
    WHERE name = 'lab' AND is_ordered
"""


def test_a_worker_is_killed_and_airflow_goes_silent(stack):
    """Together, since a lease and a call each take 20 seconds to run out."""
    triggers = stack.ledger.spoil("hang", f"{TRIGGER}$")
    (trigger,) = stack.until("a trigger to land", lambda: triggers)
    stack.kill(trigger.caller)
    released = len(stack.triggers())
    stack.ledger.mend()

    stack.relay.silent_at, calls = b"FROM dag_run", stack.remote.spoil("hang")
    stack.sql("UPDATE backfills_deployment SET due_at = now() WHERE name = 'remote'")
    stack.until("a query and a request to hang", lambda: stack.relay.hung() and calls)
    # New connections work again. The two silent ones never will.
    stack.relay.silent_at = None
    stack.remote.mend()
    stack.change_production()
    stack.until("the other worker to carry on", lambda: len(stack.triggers()) > released)
    stack.start(trigger.caller)

    stack.assert_unharmed(outages=["production", "remote"])
    assert not stack.relay.hung() and calls[0].has_given_up


def test_beat_is_killed_and_then_two_run(stack):
    stack.kill("beat")
    stack.change_production()
    stack.start("beat")
    stack.start("second-beat")
    with redis.Redis.from_url(stack.redis.url) as broker, broker.monitor() as monitor:
        senders = set()

        def both_tick():
            while monitor.connection.can_read():
                senders.update(
                    re.findall(r'^LPUSH.*"task": "tick".*"origin": "gen(\d+)@', monitor.next_command()["command"])
                )
            return senders >= {str(stack.processes[name].pid) for name in ("beat", "second-beat")}

        stack.until("both to tick", both_tick)
    stack.launch_native()

    stack.assert_unharmed()
    stack.kill("second-beat")


def test_redis_is_restarted_and_flushed(stack):
    logs = [stack.product.folder / f"{name}.log" for name in WORKERS]
    with redis.Redis.from_url(stack.redis.url) as broker:

        def both_listen():
            return sum(client["cmd"] == "brpop" for client in broker.client_list()) == len(WORKERS)

        stack.until("both workers to listen", both_listen)
        before = [log.read_text().count("Connection refused") for log in logs]
        stack.redis.stop()
        stack.change_production()
        for log, count in zip(logs, before, strict=True):
            stack.until("a worker to miss Redis", lambda: log.read_text().count("Connection refused") > count)  # noqa: B023
        stack.redis.start()
        stack.until("both workers to listen again", both_listen)
        since = stack.now()
        stack.until(
            "a cycle between flushes", lambda: broker.flushall() and stack.deployments("mirrored_at")["ledger"] > since
        )
    stack.assert_unharmed()


def test_our_database_restarts_during_a_creation_a_trigger_and_a_mail(stack):
    creations = stack.remote.spoil("held", f"{CREATE}$")
    stack.launch_native()
    stack.until("a creation to land", lambda: creations)
    triggers = stack.ledger.spoil("held", f"{TRIGGER}$")
    stack.until("a trigger to land", lambda: triggers)
    stack.mail_server.is_holding = True
    stack.change_production()
    stack.until("a mail to be on its way", lambda: stack.mail_server.has_one_waiting)
    sent = len(stack.mail_server.received)

    stack.our_server.stop()
    stack.remote.mend()
    stack.ledger.mend()
    stack.mail_server.is_holding = False
    wait_for("the mail to be accepted", lambda: len(stack.mail_server.received) > sent)
    stack.our_server.start()

    stack.assert_unharmed()


def test_airflows_database_restarts(stack):
    stack.their_server.stop()
    try:
        wait_for("the outage to show", lambda: stack.deployments("error")["production"])
    finally:
        stack.their_server.start()
    stack.change_production()

    stack.assert_unharmed(outages=["production", "ledger"])


def test_airflows_api_answers_badly(stack):
    faults = {"500": "answered 500", "html": "not with JSON", "cut": "cut short", "html 404": "not with JSON"}
    stack.change_production()
    for fault, cause in faults.items():
        stack.sql("UPDATE backfills_deployment SET due_at = now(), error = '' WHERE name = 'remote'")
        stack.remote.spoil(fault)
        # Read as Airflow's own, a gateway's 404 would mean that the run in flight was deleted.
        victims = stack.ledger.spoil(fault, "GET" if fault == "html 404" else f"{TRIGGER}$")
        stack.until(f"the cause of {fault} to show", lambda: victims and cause in stack.deployments("error")["remote"])  # noqa: B023
    stack.ledger.mend()
    stack.remote.mend()

    stack.assert_unharmed(outages=["remote"])


def test_a_hanging_deployment_among_twenty_delays_no_other(stack):
    """Its database never finishes the greeting. Another's API sits on a creation. Neither call times out here."""
    with Relay(stack.their_server.port) as relay:
        patient = f"{relay.url_of(stack.quiet.url)}?connect_timeout=3600"
        with (
            stack.connected("other", "--database", stack.quiet.url, copies=16),
            stack.connected("silent", "--database", patient),
        ):
            others, cycles = set(stack.deployments("id")) - {"silent", "remote"}, defaultdict(set)
            assert len(others) == 19
            relay.silent_at, creations = b"backfillwatch", stack.remote.spoil("held", f"{CREATE}$")
            stack.launch_native()
            (call,) = stack.until("both to hang", lambda: creations and relay.victims)
            stack.change_production()

            def others_go_round():
                for name, read_at in stack.deployments("mirrored_at").items():
                    cycles[name].add(read_at)
                return all(len(cycles[name]) > 3 for name in others)

            stack.until("three cycles of every other deployment", others_go_round)
            assert relay.hung() == [call] and len(cycles["silent"]) == 1
        relay.hang_up()
    stack.remote.mend()

    stack.assert_unharmed()


def test_forty_hanging_deployments_use_up_none_of_our_connections(stack):
    limit = base.CONNECTIONS
    stack.sql(SILENCE_OUTAGES)
    with Relay(stack.their_server.port) as relay:
        relay.silent_at = b"FROM dag_run"
        with stack.connected("hung", "--database", relay.url_of(stack.quiet.url), copies=39):
            stack.until("more to hang than there are connections", lambda: len(relay.hung()) > len(WORKERS) * limit)
            in_use = "SELECT count(*) FROM pg_stat_activity WHERE application_name = ANY(%s) GROUP BY application_name"
            assert max(stack.sql(in_use, list(WORKERS))) <= (limit,)
            stack.wait_until_read("production", "ledger")
        relay.hang_up()
    stack.sql("DELETE FROM backfills_silence")

    stack.assert_unharmed()


def purge(stack):
    """As `airflow db clean` does, which takes old runs and log rows."""
    stack.until("a few runs to end", lambda: len(stack.ledger.airflow.in_state("success")) >= 3)
    with stack.ledger.lock:
        for run in stack.ledger.airflow.in_state("success")[:-1]:
            del stack.ledger.airflow.runs[run.run_id]
    stack.production.sql("DELETE FROM log")
    stack.change_production()


def two_faults_of(stack, snapshot):
    """In both snapshots, backfill 23 has stranded runs and 31 ran out of order."""
    airflow = stack.new_airflow(snapshot)
    of_others = "dag_id NOT IN (SELECT dag_id FROM backfill)"
    airflow.sql(
        "DELETE FROM backfill WHERE id NOT IN (23, 31)",
        "DELETE FROM backfill_dag_run WHERE backfill_id NOT IN (23, 31)",
        *(f"DELETE FROM {table} WHERE {of_others}" for table in ("dag", "dag_run", "log", "serialized_dag")),
    )
    airflow.insert("serialized_dag", **stack.ledger_database.rows("serialized_dag")[0]._asdict())
    return airflow


def test_airflows_database_is_purged_or_reset(stack):
    """In a reset, it is gone for a while, and then other backfills have the old ids."""
    purge(stack)
    old, new = two_faults_of(stack, "af332_2_open"), two_faults_of(stack, "af321_2_open")
    name, new_name = old.engine.url.database, new.engine.url.database
    both = [(23, "stranded_runs"), (31, "out_of_order")]

    def unresolved(where="true"):
        joined = "backfills_finding f JOIN backfills_deployment d ON d.id = f.deployment_id AND name = 'lab'"
        joined += " JOIN backfills_backfill b ON b.id = backfill_id AND NOT is_ordered"
        is_open = "resolved_at IS NULL AND kind <> 'blocked'"
        return sorted(stack.sql(f"SELECT airflow_id, kind FROM {joined} WHERE {is_open} AND {where}"))

    with (
        psycopg.connect(f"{stack.their_server.url}/postgres", autocommit=True) as server,
        Gateway(FakeAirflow()) as api,
        stack.connected("lab", "--database", old.url, "--api", api.url, "--yes"),  # The fake is another Airflow.
    ):
        dates = ["--from", "2025-01-01", "--to", "2025-01-05"]
        stack.commands(["create", "lab", "orders", *dates, "--ordered", "--max-active-runs", "1", "--yes"])
        wait_for("the findings", lambda: unresolved() == both, 120)
        wait_for("a run to be seen queued", lambda: stack.sql(f"{LAB_ORDERED} AND counts ? 'queued'"), 120)
        before = stack.rows("lab")

        server.execute(f"DROP DATABASE {name} WITH (FORCE)")
        wait_for("the outage to show", lambda: "does not exist" in stack.deployments("error")["lab"], 120)
        assert unresolved() == both
        server.execute(f"ALTER DATABASE {new_name} RENAME TO {name}")
        api.airflow.runs.clear()

        wait_for(
            "the new findings",
            lambda: unresolved("removed_at IS NOT NULL") and unresolved("removed_at IS NULL") == both,
            120,
        )
        wait_for("the ordered backfill to stop", lambda: stack.sql(f"{LAB_ORDERED} AND halt_reason > ''"), 120)
        stack.assert_unharmed(outages=["lab"])

    after = stack.rows("lab")
    kept = sorted((number, bool(removed_at)) for _, number, removed_at in after["backfills"] if number)
    assert kept == [(23, False), (23, True), (31, False), (31, True)]
    assert {row[0] for row in before["ordinals"]} < {row[0] for row in after["ordinals"]}
    assert unresolved("removed_at IS NOT NULL") == [(31, "out_of_order")]  # That did happen.
    assert len(api.airflow.writes) == 1
