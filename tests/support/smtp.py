"""A real mail server and a real web server on loopback, which remember what they were sent."""

import asyncio
import json
import socket
import ssl
import threading
from datetime import UTC, datetime, timedelta
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, HTTPServer
from ipaddress import ip_address

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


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


def only_login(user, password):
    """An authenticator for a MailServer, of bytes."""
    return lambda server, session, envelope, mechanism, given: AuthResult(
        success=(given.login, given.password) == (user, password), handled=False
    )


class PrivateCa:
    def __init__(self, folder):
        self.folder, self.file, self._key = folder, folder / "ca.pem", ec.generate_private_key(ec.SECP256R1())
        signs_certificates = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
        self.file.write_bytes(self._issue("CA", self._key, x509.BasicConstraints(True, None), signs_certificates))

    def server_context(self, address="127.0.0.1"):
        key, chain = ec.generate_private_key(ec.SECP256R1()), self.folder / "server.pem"
        secret = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        names = x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))])
        chain.write_bytes(secret + self._issue("server", key, names))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(chain)
        return context

    def _issue(self, name, key, *extensions):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("CA", name))
        now, day = datetime.now(UTC), timedelta(days=1)
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), serial, now - day, now + day)
        for extension in extensions:
            builder = builder.add_extension(extension, critical=True)
        builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        authority = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        certificate = builder.add_extension(authority, critical=False).sign(self._key, hashes.SHA256())
        return certificate.public_bytes(serialization.Encoding.PEM)


def body(message, kind="plain"):
    return message.get_body([kind]).get_content()


class WebServer(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.status, self.received = f"http://127.0.0.1:{self.server_port}/hook/s3cret", 200, []
        self.answer = b""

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
        self.wfile.write(self.server.answer)

    do_GET = do_POST

    def log_message(self, *words):
        pass
