"""Runs the loops in a process of their own, which is killed at each step that it has not yet been killed at."""

import os
import re
import signal

from django.db import connections
from django.utils import timezone

from backfills.models import Action, Backfill, Chain
from scheduler.airflow.api import rest


class Killing:
    """A step is the moment just before, or just after, one kind of call that changes Airflow."""

    def __init__(self, loops, folder):
        self.loops, self.folder = loops, folder

    @property
    def steps(self):
        return sorted(path.name for path in self.folder.iterdir())

    def start_over(self):
        for path in self.folder.iterdir():
            path.unlink()

    def work(self):
        connections.close_all()
        if (pid := os.fork()) == 0:
            status = 1
            try:
                self._die_at_new_steps()
                self.loops.work()
                status = 0
            finally:
                os._exit(status)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) in (0, -signal.SIGKILL)
        # The dead worker's leases, without the wait.
        for model in (Action, Backfill, Chain):
            model.objects.exclude(leased_until=None).update(leased_until=timezone.now())

    def _die_at_new_steps(self):
        call = rest.Api.call

        def die_once(step):
            if not (self.folder / step).exists():
                (self.folder / step).touch()
                os.kill(os.getpid(), signal.SIGKILL)

        def call_or_die(api, method, path, **options):
            body = options.get("json") or {}
            if method == "GET" or options.get("is_read") or body.keys() == {"note"}:  # A note may be lost.
                return call(api, method, path, **options)
            what = body.get("task_ids") or body.get("is_paused", "")
            kind = f"{method} {re.sub('/dagRuns/.*', '/run', path).replace('/', ' ')} {what}"
            die_once(f"before {kind}")
            answer = call(api, method, path, **options)
            die_once(f"after {kind}")
            return answer

        rest.Api.call = call_or_die
