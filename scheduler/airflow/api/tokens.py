"""A token from a command that the server's own settings name. No form can set one."""

import os
import re
import shlex
import subprocess

from backfills.errors import PlainError

TIMEOUT_SECONDS = 60


def variable_for(deployment_name: str) -> str:
    return f"BACKFILLWATCH_TOKEN_COMMAND_{deployment_name.upper().replace('-', '_')}"


def command_for(deployment_name: str) -> str:
    return os.environ.get(variable_for(deployment_name), "").strip()


def run(command: str) -> str:
    """Run a command, and return the token that it prints.

    Its output is never repeated in an error, since it may hold the token.
    """
    try:
        words = shlex.split(command)
        done = subprocess.run(words, capture_output=True, stdin=subprocess.DEVNULL, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise PlainError(f"The token command did not end within {TIMEOUT_SECONDS} s.") from None
    except (OSError, ValueError) as error:
        raise PlainError(f"The token command cannot be run: {getattr(error, 'strerror', None) or error}.") from None
    if done.returncode:
        raise PlainError(
            f"The token command {words[0]} exited with status {done.returncode}. Run it by hand to see why."
        )
    if not re.fullmatch(rb"[!-~]+", done.stdout.strip()):
        raise PlainError(f"The token command {words[0]} must print one token and nothing else.")
    return done.stdout.strip().decode()
