"""Runs child processes, restarts those that die, and stops them with all that they started, even if killed."""

import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from backfills.errors import PlainError

logger = logging.getLogger(__name__)

GRACE_SECONDS = 8
MOST_DEATHS_A_MINUTE = 5
# Its input ends when we do, in whatever way. Children are built to be killed at any moment.
_END_GROUP_WITH_US = 'read -r _; kill -s KILL -- "-$0"'


class Stopping(Exception):
    """The supervisor is shutting down, so nothing more may start."""


@dataclass(eq=False)
class Child:
    name: str
    command: Sequence[str]
    env: Mapping[str, str] | None = None
    log: Path | None = None
    pass_fds: Sequence[int] = ()
    deaths: list[float] = field(default_factory=list)


class Supervisor:
    def __init__(self, stopping: threading.Event | None = None) -> None:
        self.stopping = stopping or threading.Event()
        self._lock = threading.Lock()
        self._services: dict[Child, subprocess.Popen[bytes]] = {}
        self._jobs: list[subprocess.Popen[bytes]] = []
        self._guards: dict[int, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self, child: Child) -> None:
        """Start a child that is meant to keep running."""
        with self._lock:
            self._services[child] = self._spawn(child)

    def run(self, child: Child) -> None:
        """Run a child to its end."""
        with self._lock:
            process = self._spawn(child)
            self._jobs.append(process)
        status = process.wait()
        with self._lock:
            self._jobs.remove(process)
        self._dismiss_guard(process)
        if self.stopping.is_set():
            raise Stopping
        if status:
            raise PlainError(f"Could not {child.name} (exit status {status}).{_see_log(child)}")

    def watch(self) -> None:
        """Keep the services running until asked to stop."""
        while not self.stopping.wait(0.5):
            with self._lock, suppress(Stopping):
                for child, process in self._services.items():
                    if process.poll() is not None:
                        self._services[child] = self._restart(child, process)

    def stop(self) -> None:
        self.stopping.set()
        with self._lock:
            processes = [*self._services.values(), *self._jobs]
            self._services.clear()
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + GRACE_SECONDS
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            _kill_group(process)
            self._dismiss_guard(process)

    def _restart(self, child: Child, dead: subprocess.Popen[bytes]) -> subprocess.Popen[bytes]:
        _kill_group(dead)
        self._dismiss_guard(dead)
        now = time.monotonic()
        child.deaths = [*(death for death in child.deaths if now - death < 60), now]
        if len(child.deaths) > MOST_DEATHS_A_MINUTE:
            raise PlainError(f"The {child.name} keeps exiting (status {dead.returncode}).{_see_log(child)}")
        logger.warning("The %s exited with status %s; restarting it.", child.name, dead.returncode)
        return self._spawn(child)

    def _spawn(self, child: Child) -> subprocess.Popen[bytes]:
        if self.stopping.is_set():
            raise Stopping
        with ExitStack() as stack:
            output = stack.enter_context(child.log.open("ab")) if child.log else None
            process = subprocess.Popen(
                child.command,
                env=child.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=child.pass_fds,
                # A group of its own: Ctrl-C reaches only us, and we can end the child's own children.
                start_new_session=True,
            )
        guard = ["/bin/sh", "-c", _END_GROUP_WITH_US, str(process.pid)]
        self._guards[process.pid] = subprocess.Popen(guard, stdin=subprocess.PIPE, start_new_session=True)
        return process

    def _dismiss_guard(self, ended: subprocess.Popen[bytes]) -> None:
        """The id of a process that has ended may be given to another."""
        if guard := self._guards.pop(ended.pid, None):
            guard.kill()
            guard.communicate()


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _see_log(child: Child) -> str:
    return f" See {child.log}." if child.log else ""
