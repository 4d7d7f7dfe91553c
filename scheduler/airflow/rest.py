"""Calls Airflow's REST API: logs in, renews the token, and names the cause of each failure."""

import re
from types import TracebackType
from typing import Any, Self
from urllib.parse import urlsplit

import httpx

from backfills.errors import PlainError

TIMEOUT_SECONDS = 20.0


class ApiError(PlainError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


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
    def __init__(self, url: str, *, username: str = "", password: str = "", token: str = "") -> None:
        self.url = url
        self._login = {"username": username, "password": password} if username else None
        self._token = token
        self._http = httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._http.close()

    def verify(self) -> str:
        """Airflow's version, once the address and any credentials have proved good."""
        response = self._send("GET", "/api/v2/version")
        if response.status_code == 404:
            raise ApiError(
                f"{self.url} has no /api/v2: it is not Airflow 3, or a path prefix is missing.", 404
            )
        answer = self._json(response)
        if not isinstance(answer, dict) or "version" not in answer:
            raise ApiError(f"{self.url} answered, but not as Airflow's API does.")
        if self._login or self._token:
            self.call("GET", "/dags", params={"limit": 1})
        return str(answer["version"])

    def call(self, method: str, path: str, **options: Any) -> Any:
        had_token = bool(self._token)
        response = self._send(method, f"/api/v2{path}", headers=self._authorization(), **options)
        # Airflow did nothing with a request that it answered 401, so even a write may be sent again.
        if response.status_code == 401 and self._login and had_token:
            self._token = ""
            response = self._send(method, f"/api/v2{path}", headers=self._authorization(), **options)
        return self._json(response)

    def _authorization(self) -> dict[str, str]:
        if self._login and not self._token:
            response = self._send("POST", "/auth/token", json=self._login)
            if response.status_code in (400, 401, 403):
                raise ApiError("Wrong user name or password for Airflow's API.", 401)
            answer = self._json(response)
            if not isinstance(answer, dict) or "access_token" not in answer:
                raise ApiError(f"{self.url} gave no token for this login.")
            self._token = answer["access_token"]
        return {"Authorization": f"Bearer {self._token}"} if self._token else {}

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            return self._http.request(method, path, **options)
        except httpx.TimeoutException:
            raise ApiError(f"Airflow's API at {self.url} did not answer in time.") from None
        except (httpx.LocalProtocolError, UnicodeEncodeError):
            raise ApiError("The API token holds characters that a token cannot have.") from None
        except httpx.HTTPError as error:
            raise ApiError(f"Cannot reach Airflow's API at {self.url}: {error}") from None

    def _json(self, response: httpx.Response) -> Any:
        status = response.status_code
        if response.is_redirect:
            raise ApiError(f"{self.url} redirects elsewhere. Use Airflow's final address.", status)
        if status == 204:
            return None
        try:
            answer = response.json()
        except ValueError:
            raise ApiError(
                f"{self.url} answered {status}, but not with JSON as Airflow's API does.", status
            ) from None
        if response.is_success:
            return answer
        detail = answer.get("detail") if isinstance(answer, dict) else answer
        if status == 401 or (status == 403 and "token" in str(detail).lower()):
            raise ApiError("Airflow's API did not accept the token: it is missing, wrong or expired.", status)
        raise ApiError(f"Airflow's API answered {status}: {str(detail)[:300]}", status)
