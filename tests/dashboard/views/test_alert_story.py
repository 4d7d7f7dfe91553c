"""One finding's mail, from the real worker to a real mail server, through an outage and a kill."""

import os
import signal
import sqlite3
from contextlib import closing

from tests.support.smtp import MailServer, WebServer
from tests.support.waiting import wait_for

# A backfill of the snapshot whose one fault is six stranded runs.
DAG, BACKFILL = "refunds_sync", 37


def test_exactly_the_expected_mails_arrive(product, airflow_db):
    def sql(statement):
        with closing(sqlite3.connect(product.home / "backfillwatch.sqlite3", timeout=30)) as database, database:
            return database.execute(statement).fetchall()

    with MailServer() as server, WebServer() as monitor:
        server.stop()
        product.env |= {
            "EMAIL_URL": server.url,
            "BACKFILLWATCH_ALERT_GRACE": "1",
            "BACKFILLWATCH_HEARTBEAT_URL": monitor.url,
        }
        product.succeed("connect", "production", "--database", airflow_db.load("af332_2_open").url)
        assert "is now subscribed, from warning up" in product.succeed("subscribe", "ada@example.com", "--dag", DAG)
        browser = product.up().signed_in()

        wait_for("the outage to show", lambda: "Connection refused" in browser.get("/alerts/").text)
        server.is_hanging = True
        server.start()
        (interrupted,) = wait_for("the worker to be in the middle of sending", lambda: server.interrupted)
        (worker,) = (pid for pid, command in product.descendants().items() if " worker " in command)
        os.kill(worker, signal.SIGKILL)
        server.is_hanging = False
        # In place of waiting for the dead worker's leases to run out, and then for four hours.
        for table in ("mail", "notifier", "deployment", "heartbeat"):
            sql(f"UPDATE backfills_{table} SET leased_until = '2000-01-01' WHERE leased_until IS NOT NULL")
        wait_for("a new worker to send it", lambda: sql("SELECT 1 FROM backfills_mail WHERE state = 'sent'"))
        sql("UPDATE backfills_mail SET sent_at = datetime(sent_at, '-4 hours')")
        wait_for("the reminder", lambda: sql("SELECT count(*) FROM backfills_mail WHERE state = 'sent'") == [(2,)])

        ((finding,),) = sql("SELECT finding_id FROM backfills_alert a JOIN backfills_telling ON alert_id = a.id")
        token = {"csrfmiddlewaretoken": browser.cookies["backfillwatch_csrf"]}
        browser.post(f"/findings/{finding}/acknowledge/", data=token).raise_for_status()
        sql("UPDATE backfills_mail SET sent_at = datetime(sent_at, '-4 hours')")
        latest = "SELECT ran_at FROM backfills_notifier"
        before = sql(latest)
        wait_for("a round that could have reminded", lambda: sql(latest) != before)
        airflow_db.update("dag_run", {"backfill_id": BACKFILL, "state": "queued"}, state="success")
        wait_for("the recovery", lambda: len(server.received) >= 3)
        wait_for("the heartbeat", lambda: monitor.received)
        assert product.stop() == 0

    opening, reminder, recovery = server.received
    assert sql("SELECT count(*) FROM backfills_mail") == [(3,)]
    fault = opening["Subject"].removeprefix("[production] ")
    assert fault.startswith(f"{DAG} #{BACKFILL}: ") and "will never start" in fault
    assert reminder["Subject"] == f"[production] Reminder: {fault}"
    assert recovery["Subject"] == f"[production] Resolved: {fault}"
    assert interrupted["Message-ID"] == opening["Message-ID"] == reminder["In-Reply-To"] == recovery["In-Reply-To"]
