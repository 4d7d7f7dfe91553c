"""httpx limits each wait for the next byte, so a reply that trickles would never end. This limits the whole call."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx


class Deadline:
    """Limits how long a whole call takes. It is for a client that makes one call at a time, on one connection."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._has_passed = False

    @contextmanager
    def after(self, seconds: float) -> Iterator[dict[str, Any]]:
        """Hang up if the block takes longer than `seconds`. Yields the request's `extensions`."""
        self._has_passed = False
        timer = threading.Timer(seconds, self._hang_up)
        timer.daemon = True
        timer.start()
        try:
            yield {"trace": self._note_socket}
        except httpx.HTTPError:
            if not self._has_passed:
                raise
        finally:
            timer.cancel()
        # Also with no error: a reply that gave no length seems to end where we hung up.
        if self._has_passed:
            raise httpx.ReadTimeout("it did not finish in time")

    def _note_socket(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._socket = details["return_value"].get_extra_info("socket")
            if self._has_passed:
                self._hang_up()

    def _hang_up(self) -> None:
        self._has_passed = True
        if self._socket:
            with suppress(OSError):
                # Beneath any TLS, whose state belongs to the reading thread.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
