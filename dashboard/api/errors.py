"""The one shape of every error under /api/, whoever raised it."""

from collections.abc import Callable, Iterable
from http import HTTPStatus

from django.http import HttpRequest, HttpResponse, JsonResponse
from pydantic import BaseModel


class Detail(BaseModel):
    field: str
    code: str
    message: str


class Problem(BaseModel):
    code: str
    message: str
    details: list[Detail]


class Error(BaseModel):
    error: Problem


_CODES = {400: "bad_request", 409: "refused", 413: "too_large", 422: "invalid", 500: "server_error"}
_MESSAGES = {
    400: "The request cannot be read: check its host, address and size.",
    404: "There is no such address. See /api/v1/docs.",
    405: "This address does not take that method.",
    500: "Something went wrong here. The web server's log has more.",
}


def error_response(status: int, message: str, details: Iterable[Detail] = ()) -> HttpResponse:
    code = _CODES.get(status) or HTTPStatus(status).name.lower()
    problem = Problem(code=code, message=message, details=list(details))
    return JsonResponse(Error(error=problem).model_dump(), status=status)


def json_errors(get_response: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    """Middleware for the errors that Django answers by itself, with a page."""

    def handle(request: HttpRequest) -> HttpResponse:
        response = get_response(request)
        status = response.status_code
        if status < 400 or not request.path.startswith("/api/") or isinstance(response, JsonResponse):
            return response
        reshaped = error_response(status, _MESSAGES.get(status, response.reason_phrase))
        if "Allow" in response:
            reshaped["Allow"] = response["Allow"]
        return reshaped

    return handle
