"""Start the dashboard, a worker and beat. Ctrl-C stops them all."""

import argparse
import errno
import logging.config
import multiprocessing
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ProcessPoolExecutor

from backfills.errors import PlainError
from dashboard.cli.startup import ensure_admin, sole_use_of_home, start_django
from dashboard.config import environment, logs
from dashboard.runtime.supervisor import Child, Supervisor

# Long creations and busy ordered backfills each hold one, and the mirror must still get its turn.
WORKER_THREADS = 64
EVERY_ADDRESS = ("0.0.0.0", "::")


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--demo", action="store_true", help="also run a real Airflow, with faults to look at")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default %(default)s)")
    parser.add_argument("--port", type=_port, default=8000, help="default %(default)s")


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def run(arguments: argparse.Namespace) -> int:
    with sole_use_of_home(), _listen(arguments.host, arguments.port) as listener:
        host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
        allowed = "*" if arguments.host in EVERY_ADDRESS and not environment.public_url() else host
        os.environ["BACKFILLWATCH_ALLOWED_HOSTS"] = os.environ.get("BACKFILLWATCH_ALLOWED_HOSTS") or allowed
        shown = "127.0.0.1" if arguments.host in EVERY_ADDRESS else host
        url = environment.public_url() or f"http://{shown}:{listener.getsockname()[1]}"
        os.environ["BACKFILLWATCH_LOCAL_URL"] = url  # For the links in mail.
        logging.config.dictConfig(logs.configuration())
        # In a process of its own, so that this one, which only supervises, never holds Django in memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _end_with_parent) as helper:
            login = helper.submit(_get_ready).result()

        stopping = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: stopping.set())

        with Supervisor(stopping) as supervisor:
            if arguments.demo:
                start_django()
                from dashboard.demo import startup as demo

                demo.begin(supervisor)
            for child in _children(listener):
                supervisor.start(child)
            print(f"backfillwatch is at {url}\n{login}\nCtrl-C stops it.", flush=True)
            supervisor.watch()
    return 0


def _end_with_parent() -> None:
    """A helper that outlived `up` would keep its port and its lock."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _get_ready() -> str:
    """Returns how to sign in."""
    start_django()
    from django.db import connection

    from dashboard.demo import startup as demo
    from dashboard.runtime import liveness

    demo.forget_start()
    liveness.note_start()
    login = ensure_admin()
    connection.close()
    return login


def _listen(host: str, port: int) -> socket.socket:
    """We bind and hand the socket on, so a taken port fails here and early visitors merely wait."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PlainError(f"Port {port} on {host} is already in use. Choose another with --port.") from None
        raise PlainError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None


def _children(listener: socket.socket) -> list[Child]:
    # -P keeps the current folder off the import path: our package names are common words.
    python = [sys.executable, "-P", "-m"]
    web = [*python, "gunicorn", "--config=python:dashboard.web", "dashboard.wsgi"]
    web += [f"--bind=fd://{listener.fileno()}", "--graceful-timeout=3", f"--chdir={environment.home()}"]
    celery = [*python, "celery", "--quiet"]
    worker = [*celery, "--app=dashboard.worker", "worker", "--pool=threads", f"--concurrency={WORKER_THREADS}"]
    worker += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    return [
        Child("web server", web, pass_fds=(listener.fileno(),)),
        # Celery warns about root because of pickle, which it is not allowed to load here.
        Child("worker", worker, env={**os.environ, "PYTHONWARNINGS": "ignore:You're running the worker"}),
        Child("beat", [*celery, "--app=dashboard.beat", "beat"]),
    ]
