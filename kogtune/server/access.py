"""Who may ask, and for how much."""

import asyncio
import ipaddress
import secrets

from fastapi import Request
from starlette.requests import ClientDisconnect

from kogtune.server.errors import ApiError

UPLOAD_TIMEOUT_S = 30
_LEAST_BODY_LIMIT, _BODY_BYTES_PER_TOKEN = 1 << 20, 32


def require_access(request: Request, api_key: str | None) -> None:
    """With no key, any page in the user's browser could post here, and read the answer by pointing its name at us."""
    if api_key:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), api_key.encode()):
            raise ApiError(401, "send this server's API key as `Authorization: Bearer KEY`", code="invalid_api_key")
    elif (origin := request.headers.get("origin")) is not None:
        host = request.headers.get("host", "")
        if origin.partition("://")[2] != host or not _is_fixed_name(host):
            raise ApiError(403, "with no --api-key, only this server's own page, opened by address, may use it")


def _is_fixed_name(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        return name == "localhost" or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def body_limit(max_context: int) -> int:
    return max(_LEAST_BODY_LIMIT, _BODY_BYTES_PER_TOKEN * max_context)


async def read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, f"the request is over this server's limit of {limit:,} bytes", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_S):
            async for part in request.stream():
                body += part
                if len(body) > limit:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the request's body didn't arrive within {UPLOAD_TIMEOUT_S} s") from None
    return bytes(body)
