"""Logs a line of JSON for each request to the API. It never holds a prompt, a reply or an error's message."""

import json
import logging
import time
from collections.abc import Collection, Sequence
from datetime import UTC, datetime

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kogtune.server.events import RequestOutput

log = logging.getLogger("kogtune")

_FIELDS = "kogtune.logged"  # the key in an ASGI scope
_MAX_PATH = 100


class RequestLog:
    """ASGI middleware. It logs a request when its response ends, with the fields that `note` added meanwhile."""

    def __init__(self, app: ASGIApp, unlogged_paths: Collection[str]) -> None:
        self._app, self._unlogged_paths = app, unlogged_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in self._unlogged_paths:
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        scope[_FIELDS] = fields = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "client": scope["client"] and scope["client"][0],
            "method": scope["method"],
            "path": scope["path"][:_MAX_PATH],
            "status": None,  # stays None if the client leaves before the first token
        }

        async def send_noting_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                fields["status"] = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_noting_status)
        finally:
            log.info("%s", json.dumps(fields | {"total_ms": round((time.perf_counter() - started) * 1e3, 1)}))


def note(scope: Scope, **fields: object) -> None:
    """Add fields to the request's line, if requests are logged."""
    scope.get(_FIELDS, {}).update(fields)


def note_replies(scope: Scope, outputs: Sequence[RequestOutput]) -> None:
    """Add the figures of the choices that finished. The times are those of the first."""
    if outputs:
        first = outputs[0].reply
        note(
            scope,
            reply_tokens=sum(len(output.reply.token_ids) for output in outputs),
            cached_tokens=first.cached_tokens,
            queue_ms=round(first.queue_ms, 1),
            first_token_ms=first.first_token_ms and round(first.first_token_ms, 1),
            tokens_per_s=first.tokens_per_s and round(first.tokens_per_s, 1),
            config_source=first.config_source,
        )
