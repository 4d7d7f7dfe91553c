"""Keeps each login's token for the life of the process, since a login can be slow and is audited."""

from dataclasses import dataclass
from functools import cache
from time import monotonic

# After five failed logins in 40 seconds, FAB answers 429 to every login from that address.
BACK_OFF_SECONDS = (20, 40, 80, 160)
# Keycloak's token, inside Airflow's, lasts minutes. A younger one has not run out.
FRESH_SECONDS = 30


@dataclass(repr=False)
class Login:
    """What has come of logging in to one Airflow with one password, or one command."""

    token: str = ""
    issued_at: float = 0.0
    refusals: int = 0
    """How often in a row it was refused."""
    rests_until: float = 0.0

    @property
    def is_resting(self) -> bool:
        return monotonic() < self.rests_until

    @property
    def is_fresh(self) -> bool:
        return monotonic() - self.issued_at < FRESH_SECONDS

    def accept(self, token: str) -> str:
        self.token, self.issued_at, self.refusals = token, monotonic(), 0
        return token

    def refuse(self) -> None:
        self.rests_until = monotonic() + BACK_OFF_SECONDS[min(self.refusals, len(BACK_OFF_SECONDS) - 1)]
        self.refusals += 1

    def start_again(self) -> None:
        """Make the next request log in, even if the password was just refused."""
        self.token, self.rests_until = "", 0.0


@cache
def login_for(url: str, username: str, secret: str) -> Login:
    return Login()
