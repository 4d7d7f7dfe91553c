"""Reading a real replica of PostgreSQL."""

from datetime import timedelta
from types import SimpleNamespace

import psycopg
import pytest
from django.utils import timezone

from backfills.errors import PlainError
from backfills.models import deployment as deployment_model
from scheduler.access import database_of
from scheduler.loops.mirror import database_changes
from tests.support.airflow_database import AirflowDatabase
from tests.support.mirroring import Watched
from tests.support.pages import page, words
from tests.support.servers import Postgres
from tests.support.waiting import wait_for

pytestmark = pytest.mark.servers


def test_a_replica_that_lags_is_judged_by_its_own_time_and_shown_as_stale(db, admin_client, monkeypatch):
    monkeypatch.setattr(deployment_model, "STALE_AFTER", timedelta(seconds=4))
    with Postgres() as primary:
        url = primary.new_database()
        AirflowDatabase(url).load("af332_1_healthy")
        with (
            Postgres(primary) as replica,
            psycopg.connect(url, autocommit=True) as writer,
            psycopg.connect(url.replace(primary.url, replica.url), autocommit=True) as follower,
        ):

            def replay_a_change():
                (before,) = writer.execute("UPDATE job SET latest_heartbeat = now() RETURNING now()").fetchone()
                replayed = "SELECT pg_last_xact_replay_timestamp() > %s"
                wait_for("the replay", lambda: follower.execute(replayed, [before]).fetchone()[0])

            watched = Watched(SimpleNamespace(url=url.replace(primary.url, replica.url)))
            replay_a_change()
            follower.execute("SELECT pg_wal_replay_pause()")
            paused_at, deployment = timezone.now(), watched.deployment

            def is_called_behind():
                watched.sync()
                return "is a replica, which has had no change since" in words(page(admin_client, "/"))

            wait_for("the banner", is_called_behind)
            deployment.refresh_from_db()
            assert deployment.is_stale and deployment.mirrored_at < paused_at
            with database_of(deployment) as database, database.snapshot() as airflow:
                assert airflow.now() < paused_at
            with monkeypatch.context() as impatient, pytest.raises(PlainError, match="replication has stopped"):
                impatient.setattr(database_changes, "LONGEST_REPLICA_LAG", timedelta(seconds=1))
                watched.sync()

            follower.execute("SELECT pg_wal_replay_resume()")
            replay_a_change()
            watched.sync()
            deployment.refresh_from_db()
            assert deployment.mirrored_at > paused_at
