"""Two workers and beat, on PostgreSQL and Redis, while something breaks. docs/faults.md has the promises."""

from collections import defaultdict

import pytest
import redis

from backfills.detectors.fault import PAST_EVENTS
from tests.faults.proxies import Gateway, Relay
from tests.faults.stack import CREATE, TRIGGER, WORKERS
from tests.support.airflow_database import expected_findings
from tests.support.fake_airflow import FakeAirflow
from tests.support.waiting import wait_for

pytestmark = pytest.mark.servers

SILENCE_OUTAGES = """
    INSERT INTO backfills_silence (dag_pattern, kinds, reason, created_by, created_at, expires_at)
    VALUES ('', '["deployment_unreadable"]', 'Planned', 'admin', now(), now() + '1 hour')
"""
LAB_ORDERED = """
    SELECT 1 FROM backfills_backfill JOIN backfills_deployment d ON d.id = deployment_id
    WHERE name = 'lab' AND is_ordered
"""


def test_a_worker_is_killed_before_it_hears_the_answer_to_a_trigger(stack):
    victims = stack.ledger.spoil("hang", f"{TRIGGER}$")
    (victim,) = stack.until("a trigger to land", lambda: victims)

    stack.kill(victim.caller)
    stack.ledger.mend()
    stack.change_production()

    stack.assert_unharmed()
    stack.start(victim.caller)


def test_beat_is_killed_and_then_two_run(stack):
    stack.kill("beat")
    stack.change_production()
    stack.start("beat")
    stack.start("second-beat")
    stack.assert_unharmed()

    stack.launch_native()
    stack.change_production()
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
        stack.assert_unharmed()

        stack.change_production()
        goal = len(stack.triggers()) + 3
        stack.until("runs to be released between flushes", lambda: broker.flushall() and len(stack.triggers()) >= goal)
    stack.assert_unharmed()


def test_our_database_restarts_during_a_creation_a_trigger_and_a_mail(stack):
    creations = stack.remote.spoil("held", f"{CREATE}$")
    stack.launch_native()
    stack.until("a creation to land", lambda: creations)
    stack.mail_server.is_holding = True
    stack.change_production()
    stack.until("a mail to be on its way", lambda: stack.mail_server.has_one_waiting)
    triggers = stack.ledger.spoil("held", f"{TRIGGER}$")
    stack.until("a trigger to land", lambda: triggers)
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
        wait_for("the outage to show", lambda: "refused" in stack.deployments("error")["production"])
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
    """One hangs in its database, after connecting, and one in its API. Neither connection ever comes back."""
    quiet = stack.new_airflow("af332_6_natural_two_schedulers", rows=False)
    with Relay(stack.their_server.port) as relay:
        added = {f"other-{number}": ["--database", quiet.url] for number in range(17)}
        added["silent"] = ["--database", quiet.url.replace(str(stack.their_server.port), str(relay.port))]
        with stack.connected(added):
            others = set(stack.deployments("id")) - {"silent", "remote"}
            assert len(others) == 19
            relay.silent_at, calls = b"FROM dag_run", stack.remote.spoil("hang")
            stack.sql("UPDATE backfills_deployment SET due_at = now() WHERE name = 'remote'")
            stack.change_production()
            cycles = defaultdict(set)

            def others_go_round():
                """Counts afresh whenever a hung call ends, so a slow machine only takes another try."""
                read_at, hung = stack.deployments("mirrored_at"), (*relay.victims[-1:], *calls[-1:])
                if len(hung) < 2 or any(call.has_given_up for call in hung):
                    return False
                for name in others:
                    cycles[hung, name].add(read_at[name])
                return all(len(cycles[hung, name]) > 3 for name in others)

            stack.until("three cycles of every other deployment within one hung call", others_go_round)
            relay.silent_at = None
            stack.remote.mend()
            stack.assert_unharmed(outages=["silent", "remote"])
            assert all(call.has_given_up for call in (*relay.victims, *calls))


def test_forty_hanging_deployments_use_up_none_of_our_connections(stack):
    quiet = stack.new_airflow("af332_6_natural_two_schedulers", rows=False)
    with Relay(stack.their_server.port) as relay:
        url = quiet.url.replace(str(stack.their_server.port), str(relay.port))
        relay.silent_at = b"FROM dag_run"
        stack.sql(SILENCE_OUTAGES)
        with stack.connected({f"hung-{number}": ["--database", url] for number in range(40)}):
            stack.until("all forty to hang", lambda: sum(not call.has_given_up for call in relay.victims) == 40)
            stack.wait_until_read("production", "ledger")
            in_use = "SELECT count(*) FROM pg_stat_activity WHERE application_name = ANY(%s) GROUP BY application_name"
            assert max(stack.sql(in_use, list(WORKERS))) <= (16,)
        stack.sql("DELETE FROM backfills_silence")
    stack.assert_unharmed()


def test_airflows_database_is_purged(stack):
    """As by `airflow db clean`, which takes old runs and log rows."""
    stack.until("a few runs to end", lambda: len(stack.ledger.airflow.in_state("success")) >= 3)
    with stack.ledger.lock:
        for run in stack.ledger.airflow.in_state("success")[:-1]:
            del stack.ledger.airflow.runs[run.run_id]
    stack.production.sql("DELETE FROM log")
    stack.change_production()

    stack.assert_unharmed()


def test_airflows_database_is_reset(stack):
    """Its tables are gone for a while, and then other backfills have the old ids."""
    airflow = stack.new_airflow("af332_2_open")

    def unresolved(where="true"):
        joined = "backfills_finding f JOIN backfills_deployment d ON d.id = f.deployment_id AND name = 'lab'"
        joined += " LEFT JOIN backfills_backfill b ON b.id = backfill_id"
        return sorted(stack.sql(f"SELECT airflow_id, kind FROM {joined} WHERE resolved_at IS NULL AND {where}"))

    def labelled(snapshot):
        return sorted((finding["backfill_id"], finding["kind"]) for finding in expected_findings(snapshot))

    with Gateway(FakeAirflow()) as api, stack.connected({"lab": ["--database", airflow.url, "--api", api.url]}):
        stack.commands(
            [
                "create",
                "lab",
                "orders",
                "--from",
                "2025-01-01",
                "--to",
                "2025-01-05",
                "--ordered",
                "--max-active-runs",
                "1",
                "--yes",
            ]
        )
        stack.until("the findings", lambda: unresolved() == labelled("af332_2_open"))
        stack.until("a run to be seen queued", lambda: stack.sql(f"{LAB_ORDERED} AND counts ? 'queued'"))
        before = stack.rows("lab")

        airflow.metadata.drop_all(airflow.engine)
        stack.until("the outage to show", lambda: "not an Airflow database" in stack.deployments("error")["lab"])
        assert unresolved() == labelled("af332_2_open")
        airflow.load("af321_2_open")
        api.airflow.runs.clear()

        stack.until(
            "the new findings", lambda: unresolved("removed_at IS NULL AND NOT is_ordered") == labelled("af321_2_open")
        )
        stack.until("the ordered backfill to stop and ask", lambda: stack.sql(f"{LAB_ORDERED} AND halt_reason > ''"))
        stack.assert_unharmed(outages=["lab"])

    after = stack.rows("lab")
    assert len(after["backfills"]) == len(before["backfills"]) + len(airflow.rows("backfill"))
    assert {row[0] for row in before["ordinals"]} < {row[0] for row in after["ordinals"]}
    past = [(number, kind) for number, kind in labelled("af332_2_open") if kind in PAST_EVENTS]
    assert unresolved("removed_at IS NOT NULL") == past
    assert len(api.airflow.writes) == 1
