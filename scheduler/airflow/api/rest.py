"""Calls Airflow's REST API: logs in, renews the token, backs off, and names the cause of each failure."""

import re
import ssl
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import lru_cache
from time import monotonic, sleep
from typing import Any, NoReturn, Self
from urllib.parse import urlsplit

import httpx

from backfills.errors import PlainError
from scheduler.airflow.api import permissions, tokens
from scheduler.airflow.api.deadline import Deadline
from scheduler.airflow.api.logins import Login, login_for

TIMEOUT_SECONDS = 20.0
BACK_OFF_SECONDS = (0.5, 1.0, 2.0)
LONGEST_BACK_OFF_SECONDS = 30.0
WRONG_PASSWORD = "Wrong user name or password for Airflow's API."
PAGE_SIZE = 100
LONGEST_STREAM = 20_000_000
KEPT_OF_A_STREAM = 1_000_000

_clock_offsets: dict[str, timedelta] = {}


class ApiError(PlainError):
    """A request that failed. `status` is that of Airflow's answer, if there was one."""

    def __init__(self, message: str, status: int | None = None, *, was_sent: bool = True, retry_after: int = 0) -> None:
        super().__init__(message)
        self.status = status
        self.was_sent = was_sent
        self.retry_after = retry_after

    @property
    def is_transient(self) -> bool:
        return self.status is None or self.status in (408, 429) or not 300 <= self.status < 500

    @property
    def is_general(self) -> bool:
        """Whether it is about the whole API, so that the next request would meet it too."""
        return self.status in (None, 401, 429)

    @property
    def had_no_effect(self) -> bool:
        """Whether the request surely changed nothing. If not, a write may or may not have happened."""
        return not self.was_sent or (self.status is not None and 300 <= self.status < 500 and self.status != 408)


class WriteRefused(ApiError):
    """We held the write back ourselves. Like an Airflow that cannot be reached, that had no effect and may pass."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, was_sent=False)


class _MissingField(ApiError, KeyError):
    """Also a KeyError, since answers hold users' objects, such as params, which other code probes for keys."""

    def __str__(self) -> str:
        return str(self.args[0])


class _Fields(dict[str, Any]):
    """An object in an answer. A field that is missing, as in a release that we do not know, is named."""

    def __missing__(self, name: str) -> NoReturn:
        raise _MissingField(f"An answer of Airflow's API has no field “{name}”, which backfillwatch needs.", 200)


@lru_cache(maxsize=32)
def tls_context(ca: str) -> ssl.SSLContext:
    """A TLS context that trusts the system's authorities, and those in the PEM text `ca`."""
    context = ssl.create_default_context()
    if "PRIVATE KEY" in ca:
        raise PlainError("That holds a private key. Give only the CA's certificate.")
    if ca:
        try:
            context.load_verify_locations(cadata=ca)
        except (ssl.SSLError, TypeError, ValueError):
            raise PlainError("The CA must be PEM text, starting -----BEGIN CERTIFICATE-----.") from None
    return context


def base_url(pasted: str) -> str:
    """Airflow's address with any path prefix, from whatever page or endpoint was pasted."""
    try:
        parts = urlsplit(pasted.strip().strip("'\""))
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        httpx.URL(parts.geturl())
    except (ValueError, httpx.InvalidURL):
        is_valid = False
    if not is_valid:
        raise PlainError("The API address should look like https://airflow.example.com.")
    if "@" in parts.netloc:
        raise PlainError("Leave the user and password out of the API address; they have their own fields.")
    prefix = re.sub(r"/(api/v[12]|dags)(/.*)?$", "", parts.path).rstrip("/")
    return f"{parts.scheme}://{parts.netloc}{prefix}"


class Api:
    """Sends requests to one Airflow's REST API, signing in and keeping to a budget."""

    def __init__(
        self,
        url: str,
        *,
        username: str = "",
        password: str = "",
        token: str = "",
        ca: str = "",
        command: str = "",
        budget: int = 0,
        before_waiting: Callable[[], None] = lambda: None,
        write_refusal: Callable[[], str] = lambda: "",
    ) -> None:
        """Set up a client, which sends nothing yet.

        `command` prints a token. `budget` is the most requests a second, or 0 for no limit.
        `write_refusal` is asked just before each write, and any reason that it gives holds the write back.
        """
        self._write_refusal, self.person = write_refusal, ""
        """Whom writes are sent for. Airflow knows only our own account, but logs each request's query."""
        self.url, self._command, self._budget, self._next_turn = url, command, budget, 0.0
        self._account = {"username": username, "password": password}
        self._login = login_for(url, username, command or password) if command or username else None
        self._static_token, self._before_waiting, self._deadline = token, before_waiting, Deadline()
        self._http = httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, verify=tls_context(ca))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._http.close()

    def verify(self) -> str:
        """Airflow's version, once the address and any credentials have proved good."""
        response = self._send("GET", "/api/v2/version")
        if response.status_code == 404:
            raise ApiError(f"{self.url} has no /api/v2: it is not Airflow 3, or a path prefix is missing.", 404)
        if self._login:
            self._login.start_again()
        answer = self.call("GET", "/version") if self._wants_token(response) else self._json(response)
        if not isinstance(answer, dict) or "version" not in answer:
            raise ApiError(f"{self.url} answered, but not as Airflow's API does.")
        if self.has_credentials:
            self.lets_us_in()
        return str(answer["version"])

    @property
    def has_credentials(self) -> bool:
        return bool(self._login or self._static_token)

    def lets_us_in(self) -> bool:
        """Whether the API answers us.

        False if it wants credentials and we have none; those that it refuses are an error.
        """
        try:
            self.call("GET", "/dags", params={"limit": 1})
        except ApiError as error:
            # A proxy may answer a stranger with its login page, or with a redirect to it.
            is_turned_away = error.status is not None and error.status <= 403
            if self.has_credentials or not is_turned_away:
                raise
            return False
        return True

    def call(
        self,
        method: str,
        path: str,
        *,
        is_read: bool = False,
        is_long: bool = False,
        exists: bool = False,
        **options: Any,
    ) -> Any:
        """Send a request, and return the JSON of its answer.

        Reads are tried again on 429 and 5xx. A write never is: it may have happened. Nor is a read that `is_long` and
        that a gateway gave up on, since Airflow is still at work on it. `exists` says that the path has been seen, so
        that a 404 may mean "not allowed".
        """
        is_read = is_read or method == "GET"
        if self.person and not is_read:
            options["params"] = {**options.get("params", {}), "on_behalf_of": self.person}
        for pause in BACK_OFF_SECONDS if is_read else ():
            response = self._authorized(method, path, options, is_read=is_read, exists=exists)
            if is_long and response.status_code in (504, 524):
                message = "A gateway in front of Airflow gave up waiting. Raise its timeout, or ask for fewer dates."
                raise ApiError(message, response.status_code)
            if response.status_code != 429 and response.status_code < 500:
                return self._json(response)
            with suppress(ValueError):
                pause = max(pause, float(response.headers.get("Retry-After", "")))
            if not pause <= LONGEST_BACK_OFF_SECONDS:
                return self._json(response)
            sleep(pause)
        return self._json(self._authorized(method, path, options, is_read=is_read, exists=exists))

    def get_open(self, path: str, **options: Any) -> Any:
        """Get, once, a path that Airflow serves to anyone. It logs in only if a proxy turns that request away."""
        response = self._send("GET", f"/api/v2{path}", **options)
        return self._json(self.attempt("GET", path, **options) if self._wants_token(response) else response)

    def _wants_token(self, response: httpx.Response) -> bool:
        """Whether a proxy in front of Airflow has asked for the token, as it may with its login page."""
        is_login_page = response.is_redirect or "html" in response.headers.get("Content-Type", "")
        return response.status_code in (401, 403) or (is_login_page and self.has_credentials)

    def attempt(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Send a request that changes nothing, once, and return its answer whatever its status."""
        return self._authorized(method, path, options, is_read=True)

    def pages(self, path: str, key: str, identity: str | tuple[str, ...] = (), **params: Any) -> Iterator[Any]:
        """Every row of a paged list.

        Airflow silently cuts a page short, so only the total says when to stop.
        Given the fields that identify a row, pages overlap by one. If the first row of a page is new, earlier
        ones have left the listing and others have slid past us, so we step back for them.
        """
        fields = (identity,) if isinstance(identity, str) else identity
        seen: set[tuple[Any, ...]] = set()
        offset = 0
        while True:
            page = self.call("GET", path, params={**params, "limit": PAGE_SIZE, "offset": offset})
            rows, is_last = page[key], offset + len(page[key]) >= page["total_entries"]
            if not fields:
                yield from rows
            elif offset and (not rows or tuple(rows[0][name] for name in fields) not in seen):
                offset = max(offset - PAGE_SIZE // 2, 0)
                continue
            for row in rows if fields else ():
                if (name := tuple(row[field] for field in fields)) not in seen:
                    seen.add(name)
                    yield row
            if is_last or not rows:
                return
            offset += len(rows) - (1 if fields and len(rows) > 1 else 0)
            fields = fields if len(rows) > 1 else ()

    def now(self) -> datetime:
        """The time by Airflow's clock, as far as the Date of its answers shows it."""
        return datetime.now(UTC) + _clock_offsets.get(self.url, timedelta())

    def lines(self, path: str, **params: Any) -> list[str]:
        """The last lines of an answer in JSON lines, of which only so much is read."""
        headers = {**self._authorization(), "Accept": "application/x-ndjson"}
        self._take_turn()
        tail, deadline = b"", monotonic() + TIMEOUT_SECONDS
        try:
            with (
                self._deadline.after(2 * TIMEOUT_SECONDS) as watch,
                self._http.stream(
                    "GET", f"/api/v2{path}", params=params, headers=headers, extensions=watch
                ) as response,
            ):
                if not response.is_success:
                    response.read()
                    if self._login and _refuses_token(response):
                        self._login.token = ""
                    self._json(response)
                for chunk in response.iter_bytes(65_536):
                    tail = (tail + chunk)[-KEPT_OF_A_STREAM:]
                    if response.num_bytes_downloaded > LONGEST_STREAM or monotonic() > deadline:
                        break
        except httpx.HTTPError as error:
            raise ApiError(f"Cannot read from Airflow's API at {self.url}: {error}") from None
        return tail.decode(errors="replace").split("\n")

    def _authorized(
        self, method: str, path: str, options: dict[str, Any], *, is_read: bool, exists: bool = False
    ) -> httpx.Response:
        def send() -> httpx.Response:
            headers = self._authorization()  # First, since a login can take long.
            if not is_read and (reason := self._write_refusal()):
                raise WriteRefused(reason)
            prefix = "" if path.startswith("/ui/") else "/api/v2"
            return self._send(method, prefix + path, headers=headers, **options)

        response = send()
        is_turned_away = response.status_code == 403 or (response.status_code == 404 and exists)
        # Airflow did nothing with a request whose token it refused, so even a write may be sent again.
        if self._login and (_refuses_token(response) or (is_turned_away and self._has_run_out(self._login))):
            self._login.token = ""
            return send()
        return response

    def _has_run_out(self, login: Login) -> bool:
        """Whether a token inside ours has expired, as Keycloak's does. Airflow then forbids what it had allowed."""
        if login.is_fresh:
            return False
        return self._send("GET", "/api/v2/dags?limit=1", headers=self._authorization()).status_code == 403

    def _authorization(self) -> dict[str, str]:
        token = (self._login.token or self._log_in(self._login)) if self._login else self._static_token
        return {"Authorization": f"Bearer {token}"} if token else {}

    def _log_in(self, login: Login) -> str:
        if self._command:
            self._before_waiting()
            try:
                return login.accept(tokens.run(self._command))
            except PlainError as error:
                raise ApiError(str(error), was_sent=False) from None
        if login.is_resting:
            raise ApiError(WRONG_PASSWORD, 401, was_sent=False)
        try:
            response = self._send("POST", "/auth/token", json=self._account)
            if response.status_code in (400, 401, 403):
                login.refuse()
                raise ApiError(WRONG_PASSWORD, 401)
            answer = self._json(response)
            if not isinstance(answer, dict) or "access_token" not in answer:
                raise ApiError(f"{self.url} gave no token for this login.")
        except ApiError as error:
            # Not the status of the request that was waiting for the token, which a caller may act on.
            raise ApiError(str(error), None if error.is_transient else 401, was_sent=False) from None
        return login.accept(str(answer["access_token"]))

    def _take_turn(self) -> None:
        self._before_waiting()
        if self._budget:
            sleep(max(self._next_turn - monotonic(), 0))
            self._next_turn = monotonic() + 1 / self._budget

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        self._take_turn()
        try:
            with self._deadline.after(2 * options.get("timeout", TIMEOUT_SECONDS)) as watch:
                response = self._http.request(method, path, extensions=watch, **options)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            hint = " If its certificate is from your own CA, add that CA." * ("CERTIFICATE_VERIFY" in str(error))
            raise ApiError(f"Cannot reach Airflow's API at {self.url}: {error}.{hint}", was_sent=False) from None
        except httpx.TimeoutException:
            raise ApiError(f"Airflow's API at {self.url} did not answer in time.") from None
        except (httpx.LocalProtocolError, UnicodeEncodeError):
            raise ApiError("The API token holds characters that a token cannot have.", 401) from None
        except httpx.HTTPError as error:
            raise ApiError(f"The answer from Airflow's API at {self.url} was cut short: {error}") from None
        with suppress(KeyError, TypeError, ValueError):
            offset = parsedate_to_datetime(response.headers["Date"]) - datetime.now(UTC)
            # The header is rounded down, and may have been made a moment ago.
            _clock_offsets[self.url] = offset if abs(offset) > timedelta(seconds=3) else timedelta()
        return response

    def _json(self, response: httpx.Response) -> Any:
        status, request = response.status_code, f"{response.request.method} {response.request.url.path}"
        if status == 204:
            return None
        if status == 429:
            asked = response.headers.get("Retry-After", "")
            raise ApiError(
                "Airflow's API asks for fewer requests.", status, retry_after=int(asked) if asked.isdecimal() else 0
            )
        if response.is_redirect:
            raise ApiError(f"{self.url} redirects elsewhere. Use Airflow's final address.", status)
        if _refuses_token(response):
            raise ApiError("Airflow's API did not accept the token: it is missing, wrong or expired.", 401)
        if status == 403:
            advice = permissions.advice_for(response.request.method, response.request.url.path)
            raise ApiError(f"Airflow forbids this API user to {request}. {advice}".strip(), status)
        if not response.content:
            raise ApiError(f"Airflow's API gave an empty answer ({status}) to {request}.", _proxy_status(status))
        try:
            answer = response.json(object_hook=_Fields)
        except ValueError:
            message = f"{self.url} answered {status}, but not with JSON as Airflow's API does."
            raise ApiError(message, _proxy_status(status)) from None
        if response.is_success:
            return answer
        if not (isinstance(answer, dict) and ("detail" in answer or answer.get("error") == "API route not found")):
            raise ApiError(f"{self.url} answered {status}: {_detail(answer)}", _proxy_status(status))
        opening = {404: "Airflow did not find it"}.get(status, f"Airflow's API answered {status}")
        raise ApiError(f"{opening}: {_detail(answer)}", status)


def _proxy_status(status: int) -> int:
    """A 404 that is not Airflow's own says nothing about whether a run exists."""
    return 502 if status == 404 else status


def _refuses_token(response: httpx.Response) -> bool:
    return response.status_code == 401 or (response.status_code == 403 and "JWT" in response.text)


def _detail(answer: Any) -> str:
    detail = answer.get("detail", answer) if isinstance(answer, dict) else answer
    if isinstance(detail, list):
        detail = "; ".join(f"{each.get('loc')}: {each.get('msg')}" for each in detail if isinstance(each, dict))
    return str(detail).replace("\0", "").partition("\n")[0][:300]
