"""A real OpenID Connect provider on loopback."""

from contextlib import contextmanager
from operator import attrgetter

import httpx
from authlib.integrations.flask_oauth2.requests import FlaskOAuth2Request
from oidc_provider_mock import run_server_in_thread

# The provider still asks its requests for what Authlib has since moved to their payload.
for _name in ("redirect_uri", "data"):
    setattr(FlaskOAuth2Request, _name, property(attrgetter(f"payload.{_name}")))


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
    with run_server_in_thread(require_nonce=True) as server:
        yield Provider(server.server_port)
