"""Carries one request's events to its client, for as long as the client is there."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from kogtune.server.errors import ApiError, json_response
from kogtune.server.metrics import Outcome
from kogtune.server.model import Delta, ParsedRequest, RequestOutput
from kogtune.server.protocol import Body
from kogtune.server.responses import Json, Shapes
from kogtune.server.turns import AsyncEngine, Event

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
]
_EVENTS_PER_WRITE = 256  # a reader that is far behind mustn't keep the event loop from others


class Delivery(Response):
    """Unlike a `StreamingResponse`, it settles its status only at the first token, so an early failure has its own."""

    def __init__(self, engine: AsyncEngine, kind: type[Body], content: bytes, model_name: str) -> None:
        super().__init__()
        self._metrics, self._model_name = engine.metrics, model_name
        self._events: asyncio.Queue[Event] = asyncio.Queue()  # never longer than the reply
        self._work = engine.admit(kind, content, self._events.put_nowait)
        self._outcome: Outcome = "cancelled"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so all that can still arrive is a disconnect.
        delivering, leaving = asyncio.create_task(self._deliver(scope, receive, send)), asyncio.ensure_future(receive())
        try:
            done, _ = await asyncio.wait([delivering, leaving], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in (delivering, leaving, self._work):
                task.cancel()
            self._metrics.count_request(self._outcome)

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            parsed = await self._next()
            assert isinstance(parsed, ParsedRequest)
            shapes, deltas = Shapes(parsed, self._model_name), []
            while isinstance(event := await self._next(), Delta) and not parsed.body.stream:
                deltas.append(event)
        except ApiError as error:
            return await error.response()(scope, receive, send)
        if not parsed.body.stream:
            assert isinstance(event, RequestOutput)
            return await json_response(shapes.whole(deltas, event))(scope, receive, send)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async for text in self._stream(shapes, event):
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _stream(self, shapes: Shapes, event: Event) -> AsyncIterator[str]:
        """Whatever has piled up goes in one write."""
        chunks = list(shapes.opening())
        try:
            while isinstance(event, Delta):
                chunks.append(shapes.chunk(event))
                if self._events.empty() or len(chunks) == _EVENTS_PER_WRITE:
                    yield _as_events(chunks)
                    chunks = []
                    await asyncio.sleep(0)
                event = await self._next()
            assert isinstance(event, RequestOutput)
            chunks += shapes.closing(event)
        except ApiError as error:
            chunks.append(error.to_json())
        yield _as_events(chunks)

    async def _next(self) -> Event:
        event = await self._events.get()
        if isinstance(event, ApiError):
            self._outcome = outcome_of(event)
            raise event
        if isinstance(event, RequestOutput):
            self._outcome = "completed"
        return event


def outcome_of(error: ApiError) -> Outcome:
    return "failed" if error.status >= 500 else "queue_full" if error.status == 429 else "refused"


def _as_events(chunks: Iterable[Json]) -> str:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
