"""A real OpenID Connect provider on loopback."""

import subprocess
from contextlib import contextmanager

import httpx
from uv import find_uv_bin

from dashboard.demo.local_airflow import free_port
from tests.support.servers import is_listening
from tests.support.waiting import wait_for

# It needs an older Authlib than ours, and so has an environment of its own.
PROGRAM = ("tool", "run", "--quiet", "--with", "authlib==1.6.*", "oidc-provider-mock==0.3.4")


class Provider:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self.env = {
            "BACKFILLWATCH_OIDC_ISSUER": self.url,
            "BACKFILLWATCH_OIDC_CLIENT_ID": "backfillwatch",
            "BACKFILLWATCH_OIDC_CLIENT_SECRET": "a secret for tests",
            "BACKFILLWATCH_OIDC_ADMIN_GROUPS": "platform",
            "BACKFILLWATCH_OIDC_VIEWER_GROUPS": "analysts, managers",
        }

    def describe(self, subject, **claims):
        claims = {"preferred_username": subject, "email": f"{subject}@example.com"} | claims
        httpx.put(f"{self.url}/users/{subject}", json=claims).raise_for_status()

    def sign_in(self, page, subject):
        """In a real browser, from the sign-in page."""
        page.get_by_role("link", name="Use single sign-on").click()
        page.locator('input[name="sub"]').first.fill(subject)
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.get_by_role("button", name="Sign out").wait_for()


@contextmanager
def provider():
    port = free_port()
    flags = ("--host", "127.0.0.1", "--port", str(port), "--require-nonce", "true")
    with subprocess.Popen([find_uv_bin(), *PROGRAM, *flags]) as process:
        try:
            wait_for("the provider", lambda: process.poll() is not None or is_listening(port), 180)
            yield Provider(port)
        finally:
            process.terminate()
