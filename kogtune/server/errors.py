"""HTTP errors in OpenAI's JSON format."""

import json
from typing import Any

from fastapi import Response

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """An error that the client receives as an HTTP status and a JSON body."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self._param, self._code = status, param, code

    def to_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self._param, "code": self._code}}

    def response(self) -> Response:
        return json_response(self.to_json(), self.status, _HEADERS.get(self.status))


def unsupported(param: str, reason: str) -> ApiError:
    return ApiError(400, f"{param}: {reason}", param, "unsupported_parameter")


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Return a JSON response. It is escaped to ASCII, so that even a lone surrogate can be encoded."""
    return Response(json.dumps(content), status, headers, "application/json")
