"""Today's code on a release's stored state, among the Airflows as that release left them.

It uses the command line, the routes, the list of loops and the names of tables, and nothing else of the product.
"""

import json
import os
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cached_property
from types import SimpleNamespace
from unittest import mock

import httpx
import time_machine
from django.db import connection
from django.test import Client

from dashboard.cli import main
from tests.support.airflow_database import AirflowDatabase
from tests.support.fake_airflow import FakeAirflow
from tests.support.smtp import MailServer

DOWNTIME = timedelta(minutes=1)
TURN = timedelta(seconds=3)


@contextmanager
def upgraded(state):
    """The clock goes on from where the release stopped, so no session or silence ever expires."""
    with ExitStack() as stack:
        clock = stack.enter_context(time_machine.travel(state["stopped_at"] + DOWNTIME))
        installation = Installation(state, clock, stack.enter_context(MailServer()))
        stack.enter_context(mock.patch.object(httpx.HTTPTransport, "handle_request", installation.answer))
        os.environ.update(state["environment"], EMAIL_URL=installation.mail_server.url)
        assert main(["prepare"]) == 0
        yield installation


def restored(data):
    airflow = FakeAirflow()
    airflow.dag |= data["dag"]
    for run in data["runs"]:
        airflow.add_run(run["logical_date"], **run)
    airflow.backfills = [SimpleNamespace(**backfill) for backfill in data["backfills"]]
    airflow.links, airflow.log, airflow.started = data["links"], data["log"], data["started"]
    return airflow


class Installation:
    def __init__(self, state, clock, mail_server):
        self.state, self.clock, self.mail_server = state, clock, mail_server
        self.airflows = {name: restored(data) for name, data in state["airflows"].items()}
        self.failing, self.passwords, self.posts = {}, {}, []
        self.databases = {}
        for name, snapshot in state["snapshots"].items():
            self.databases[name] = AirflowDatabase(f"sqlite:///{name}.db").load(snapshot, as_of_now=False)
        for name, data in state["airflows"].items():
            if data["has_database"]:
                self.databases[name] = AirflowDatabase(f"sqlite:///{name}.db").load("af332_2_open", rows=False)

    def answer(self, request):
        """Stands in for the network."""
        request.read()
        if request.url == self.state["secrets"]["webhook"]:
            self.posts.append(json.loads(request.content))
            return httpx.Response(200)
        (name,) = (name for name, data in self.state["airflows"].items() if data["port"] == request.url.port)
        if request.url.path.endswith("/auth/token"):
            self.passwords[name] = json.loads(request.content)["password"]
        return self.airflows[name]._handle(request)

    def turn(self, later=TURN):
        """A step of each Airflow's scheduler, then of all the work that is due."""
        from scheduler.tasks import TASKS

        for name, airflow in self.airflows.items():
            airflow.schedule(self.failing.get(name, ()))
            if name in self.databases:
                airflow.publish(self.databases[name])
        self.clock.shift(later)
        for loop in TASKS:
            for pk in loop.due_ids():
                loop.step(pk)

    def until(self, probe):
        """Gives up without a word, so that each check can say what is missing."""
        for _ in range(25):
            if probe():
                return
            self.turn()

    @cached_property
    def browser(self):
        """The admin ada signed in with it before the upgrade."""
        client = Client(headers={"Host": "localhost"})
        client.cookies["backfillwatch_session"] = self.state["secrets"]["session"]
        return client

    def bearer(self, token):
        return {"Authorization": f"Bearer {self.state['secrets']['tokens'][token]}"}

    def get(self, path, token="otto", expect=200):
        response = self.browser.get(f"/api/v1{path}", headers=self.bearer(token))
        assert response.status_code == expect, (path, response.content)
        return response.json()

    def post(self, path, body=None, **headers):
        return self.browser.post(
            f"/api/v1{path}", body or {}, "application/json", headers=self.bearer("otto") | headers
        )

    def column(self, query):
        with connection.cursor() as cursor:
            cursor.execute(query)
            return [value for (value,) in cursor.fetchall()]
