"""A real mail server and a real web server on loopback, which remember what they were sent."""

import asyncio
import json
import socket
import threading
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, HTTPServer

from aiosmtpd.controller import Controller


class MailServer:
    def __init__(self, **options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url, self._options = f"smtp://127.0.0.1:{self.port}", options
        self.received, self.refusals, self._controller = [], {}, None
        self.is_hanging, self.interrupted = False, []
        self.refusal_of_content = ""

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        options = {"hostname": "127.0.0.1", "server_hostname": "localhost", "ready_timeout": 30, **self._options}
        self._controller = Controller(self, port=self.port, **options)
        self._controller.start()

    def stop(self):
        if self._controller:
            self._controller.stop()
            self._controller = None

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address in self.refusals:
            return self.refusals[address]
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        message = message_from_bytes(envelope.content, policy=policy.default)
        assert envelope.rcpt_tos == [message["To"]]
        if self.refusal_of_content:
            return self.refusal_of_content
        if self.is_hanging:
            self.interrupted.append(message)
            await asyncio.Event().wait()  # Until the sender hangs up.
        self.received.append(message)
        return "250 OK"

    def take(self):
        taken, self.received = self.received, []
        return taken


def body(message, kind="plain"):
    return message.get_body([kind]).get_content()


class WebServer(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.status, self.received = f"http://127.0.0.1:{self.server_port}/hook/s3cret", 200, []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append(json.loads(content) if content else self.command)
        self.send_response(self.server.status)
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *words):
        pass
