"""Checks a request's API key and origin, and limits the size and upload time of its body."""

import asyncio
import ipaddress
import secrets

from fastapi import Request
from starlette.requests import ClientDisconnect

from kogtune.engine.runtime.request import TOO_LONG
from kogtune.server.errors import ApiError

UPLOAD_TIMEOUT_S = 30
_LEAST_BODY_LIMIT, _BODY_BYTES_PER_TOKEN = 1 << 20, 32
_LARGEST_BODIES_HELD = 128


def require_access(request: Request, api_key: str | None) -> None:
    """Raise unless the request has the API key or, if no key is set, comes from an allowed origin.

    Without a key, any page in the user's browser could post here, and read the answer through DNS rebinding. So a
    request with an `Origin` must come from this server's own page, opened by IP address or as localhost.
    """
    if api_key:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        given = bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        if not any(secrets.compare_digest(it.strip().encode(), api_key.encode()) for it in given):
            message = "send this server's API key as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise ApiError(401, message, code="invalid_api_key")
    elif (origin := request.headers.get("origin")) is not None:
        host = request.headers.get("host", "")
        if origin.partition("://")[2] != host or not _is_fixed_name(host):
            raise ApiError(403, "with no --api-key, only this server's own page, opened by address, may use it")


def _is_fixed_name(host: str) -> bool:
    """Return whether a `Host` header names localhost or an IP address, which DNS rebinding can't redirect."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        return name == "localhost" or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


class Uploads:
    """Reads request bodies, with limits on their size, their time and their total memory.

    No upload waits for another. If together they hold too much memory, the oldest unfinished one is timed out.
    """

    def __init__(self, max_context: int) -> None:
        self._limit = max(_LEAST_BODY_LIMIT, _BODY_BYTES_PER_TOKEN * max_context)
        self._bodies: dict[asyncio.Timeout, bytearray] = {}  # oldest first
        self._held_bytes = 0

    async def read(self, request: Request) -> bytes:
        self._require_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(UPLOAD_TIMEOUT_S) as timeout:
                self._bodies[timeout] = body = bytearray()
                async for part in request.stream():
                    self._require_size(len(body) + len(part))
                    self._add(timeout, part)
                if timeout not in self._bodies:
                    raise TimeoutError
                return bytes(body)
        except (TimeoutError, ClientDisconnect):
            raise ApiError(408, f"the request's body arrived too slowly; the limit is {UPLOAD_TIMEOUT_S} s") from None
        finally:
            self._forget(timeout)

    def _require_size(self, size: int) -> None:
        if size > self._limit:
            message = f"{TOO_LONG}: the request is over this server's limit of {self._limit:,} bytes"
            raise ApiError(413, message, code="request_too_large")

    def _add(self, timeout: asyncio.Timeout, part: bytes) -> None:
        if timeout in self._bodies:
            self._bodies[timeout] += part
            self._held_bytes += len(part)
        while self._held_bytes > _LARGEST_BODIES_HELD * self._limit:
            self._forget(slowest := next(iter(self._bodies)))
            if not slowest.expired():
                slowest.reschedule(0)

    def _forget(self, timeout: asyncio.Timeout) -> None:
        self._held_bytes -= len(self._bodies.pop(timeout, b""))
