"""Stand between the product and a server of the test's own, on loopback, and misbehave on request."""

import asyncio
import re
import selectors
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import BaseRequestHandler, ThreadingTCPServer

import httpx

from tests.support.smtp import MailServer


@dataclass(eq=False)
class Victim:
    """One call that met a fault."""

    connection: socket.socket
    caller: str = ""
    has_given_up: bool = False


class _Serving:
    daemon_threads = True
    request_queue_size = 128

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


def _wait_for_hang_up(victim):
    with suppress(OSError):
        while victim.connection.recv(65_536):
            pass
    victim.has_given_up = True


class Relay(_Serving, ThreadingTCPServer):
    """While `silent_at` is set, a connection that sends those bytes goes silent, and stays so."""

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Pipe)
        self.port, self.upstream_port, self.silent_at, self.victims = self.server_address[1], port, None, []

    def url_of(self, direct):
        return direct.replace(f":{self.upstream_port}/", f":{self.port}/")

    def hung(self):
        return [victim for victim in self.victims if not victim.has_given_up]

    def hang_up(self):
        self.silent_at = None
        for victim in self.hung():
            with suppress(OSError):
                victim.connection.shutdown(socket.SHUT_RDWR)


class _Pipe(BaseRequestHandler):
    def handle(self):
        relay, client = self.server, self.request
        with suppress(OSError), socket.create_connection(("127.0.0.1", relay.upstream_port)) as upstream:
            if not self._pass_on(client, upstream):
                return
            upstream.close()
            relay.victims.append(victim := Victim(client))
            _wait_for_hang_up(victim)

    def _pass_on(self, client, upstream):
        """True if it is time to go silent."""
        with selectors.DefaultSelector() as selector:
            for source, sink in ((client, upstream), (upstream, client)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                selector.register(source, selectors.EVENT_READ, sink)
            while True:
                for key, _ in selector.select():
                    data, mark = key.fileobj.recv(65_536), self.server.silent_at
                    if not data:
                        return False
                    if key.fileobj is client and mark is not None and mark in data:
                        return True
                    key.data.sendall(data)


class Gateway(_Serving, ThreadingHTTPServer):
    """Serves a FakeAirflow. Airflow carries out every request; a fault strikes only its answer."""

    def __init__(self, airflow):
        super().__init__(("127.0.0.1", 0), _Answer)
        self.airflow, self.url = airflow, f"http://127.0.0.1:{self.server_port}/airflow"
        self.lock, self.requests = threading.RLock(), []
        self.mend()

    def spoil(self, fault, pattern=""):
        """Until mended. Returns the list to which its victims are added."""
        victims = []
        self.fault = (fault, pattern, victims)
        return victims

    def mend(self):
        self.fault = None


class _Answer(BaseHTTPRequestHandler):
    def answer(self):
        gateway, line = self.server, f"{self.command} {self.path.partition('?on_behalf_of=')[0]}"
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with gateway.lock:
            gateway.requests.append((line, content))
            request = httpx.Request(self.command, f"http://127.0.0.1{self.path}", content=content)
            response = gateway.airflow._handle(request)
        fault, pattern, victims = gateway.fault or (None, "", [])
        with suppress(OSError):
            if fault and re.search(pattern, line):
                victims.append(
                    victim := Victim(self.connection, self.headers.get("Authorization", "").removeprefix("Bearer "))
                )
                self._spoil(fault, response, victim)
            else:
                self._send(response.status_code, response.content)

    do_GET = do_POST = do_PUT = do_PATCH = answer

    def _spoil(self, fault, response, victim):
        match fault:
            case "500":
                self._send(500, b'{"detail": "Internal Server Error"}')
            case "html":
                self._send(200, b"<html><h1>Sign in</h1></html>")
            case "html 404":
                self._send(404, b"<html><h1>No route</h1></html>")
            case "cut":
                self._send(response.status_code, response.content[:-9], len(response.content))
            case "hang":
                _wait_for_hang_up(victim)
            case "held":
                while self.server.fault:
                    time.sleep(0.05)
                self._send(response.status_code, response.content)

    def _send(self, status, content, length=None):
        self.send_response(status)
        self.send_header("Content-Length", length or len(content))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *words):
        pass


class SlowMailServer(MailServer):
    """Keeps a sender waiting while `is_holding`, and then accepts its mail."""

    is_holding = has_one_waiting = False

    async def handle_DATA(self, *arguments):
        while self.is_holding:
            self.has_one_waiting = True
            await asyncio.sleep(0.05)
        self.has_one_waiting = False
        return await super().handle_DATA(*arguments)
