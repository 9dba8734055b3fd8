"""HTTP errors. Their JSON is in OpenAI's format, unless a protocol gives its own."""

import json
from collections.abc import Callable
from typing import Any

from fastapi import Response

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """An error that the client receives as an HTTP status and a JSON body."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def to_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, body: Callable[["ApiError"], dict[str, Any]] = to_json) -> Response:
        return json_response(body(self), self.status, _HEADERS.get(self.status))


def unsupported(param: str, reason: str) -> ApiError:
    return ApiError(400, f"{param}: {reason}", param, "unsupported_parameter")


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Return a JSON response. It is escaped to ASCII, so that even a lone surrogate can be encoded."""
    return Response(json.dumps(content), status, headers, "application/json")
