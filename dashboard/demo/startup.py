"""`up --demo`: a real Airflow beside the dashboard, with backfills under way and faults to find."""

import shlex
import threading
from pathlib import Path

from django.conf import settings
from django.db import connection
from django.db.models import F

from backfills.errors import PlainError
from backfills.models import Deployment
from dashboard.demo.local_airflow import FILES, USERNAME, VERSION, LocalAirflow
from dashboard.demo.scenes import Scenes
from dashboard.runtime.supervisor import Stopping, Supervisor
from scheduler.connecting import Connection, connect

NAME = "demo"
DAGS = FILES / "dags"


def begin(supervisor: Supervisor) -> None:
    """Start the demo in the background. Returns at once. The dashboard shows each step while Airflow starts."""
    deployment, _ = Deployment.objects.get_or_create(name=NAME, defaults={"is_demo": True})
    if not deployment.is_demo:
        raise PlainError(f"A deployment of yours is named {NAME}. Use another BACKFILLWATCH_HOME for the demo.")
    _show(starting_note="Airflow is starting", error="")
    threading.Thread(target=_run, args=[supervisor], daemon=True).start()


def forget_start() -> None:
    """Mark the demo as not running.

    At each start: a demo that was interrupted must not look as if it were still starting.
    """
    interrupted = Deployment.objects.filter(is_demo=True).exclude(starting_note="")
    interrupted.update(starting_note="", error="The demo is not running. Start it with `up --demo`.")


def _run(supervisor: Supervisor) -> None:
    try:
        airflow = _start_airflow(supervisor)
        _say(f"Airflow's own UI is at {airflow.url} (user {USERNAME}, password in {airflow.password_file})")
        _say(f"Airflow's own command is {write_command(airflow)}")
        with airflow.api() as api:
            Scenes(airflow, api, _say).play()
        _say("ready")
    except Stopping:
        pass
    except Exception as error:
        if not supervisor.stopping.is_set():
            _say(f"stopped short: {error}")
            # With no connection the mirror passes it over, and so leaves this error on the page.
            _show(starting_note="", sealed_credentials="", error=f"The demo could not start. {error}")
    finally:
        connection.close()


def _start_airflow(supervisor: Supervisor) -> LocalAirflow:
    airflow = LocalAirflow(supervisor, settings.BACKFILLWATCH_HOME / "demo", DAGS)
    if not airflow.is_installed:
        _step(f"installing Airflow {VERSION}, which is needed only once")
        airflow.install()
    _step("preparing its database")
    airflow.migrate()
    _step("waiting for its scheduler and API server")
    airflow.start()
    connect(Connection(NAME, airflow.database_url, airflow.url, USERNAME, airflow.password))
    _show(starting_note="")
    return airflow


def write_command(airflow: LocalAirflow) -> Path:
    """Write a script that runs `airflow` on the demo's database, whatever Airflow the caller's shell is set up for."""
    words = [
        *("exec", "env", "-i", f"AIRFLOW_HOME={airflow.home}", f"AIRFLOW__CORE__DAGS_FOLDER={airflow.dags}"),
        *(f"AIRFLOW__DATABASE__SQL_ALCHEMY_CONN={airflow.database_url}", "AIRFLOW__CORE__LOAD_EXAMPLES=False"),
        str(airflow.venv / "bin/airflow"),
    ]
    script = airflow.home / "airflow"
    script.write_text(f'#!/bin/sh\n{shlex.join(words)} "$@"\n')
    script.chmod(0o700)
    return script


def _step(text: str) -> None:
    _say(text)
    _show(starting_note=f"Airflow is starting: {text}")


def _show(**values: str) -> None:
    Deployment.objects.filter(name=NAME).update(revision=F("revision") + 1, **values)


def _say(text: str) -> None:
    print(f"Demo: {text}", flush=True)
