"""Writes one request's events to its HTTP client, and aborts the request if the client disconnects."""

import asyncio
from collections.abc import Callable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from kogtune.server.errors import ApiError, json_response
from kogtune.server.events import Accepted, Delta, Event, Renderer, RequestOutput
from kogtune.server.metrics import Metrics, Outcome, outcome_of

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would buffer the stream
]
_EVENTS_PER_WRITE = 256  # so that a client that is far behind can't hog the event loop


class Delivery(Response):
    """A response that sends its status only at the first token, so that an early failure isn't a 200."""

    def __init__(
        self,
        task: asyncio.Task[None],
        events: asyncio.Queue[Event],
        renderer: Callable[[Accepted], Renderer],
        metrics: Metrics,
    ) -> None:
        """`task` is what `AsyncEngine.submit` returned, and `events` is the queue that it posts to."""
        super().__init__()
        self._task, self._events, self._renderer, self._metrics = task, events, renderer, metrics
        self._outcome: Outcome = "cancelled"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the only message that can still arrive is a disconnect.
        writing, disconnect = asyncio.create_task(self._write(scope, receive, send)), asyncio.ensure_future(receive())
        try:
            done, _ = await asyncio.wait([writing, disconnect], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in (writing, disconnect, self._task):
                task.cancel()
            self._metrics.count_request(self._outcome)

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        deltas = []
        if isinstance(accepted := (event := await self._next()), Accepted):
            while isinstance(event := await self._next(), Delta) and not accepted.request.stream:
                deltas.append(event)
        if isinstance(event, ApiError):
            return await event.response()(scope, receive, send)
        assert isinstance(accepted, Accepted)
        renderer = self._renderer(accepted)
        if accepted.request.stream:
            return await self._stream(renderer, accepted, event, send)
        assert isinstance(event, RequestOutput)
        await json_response(renderer.whole(deltas, event))(scope, receive, send)

    async def _stream(self, renderer: Renderer, accepted: Accepted, event: Event, send: Send) -> None:
        """Send `event` and all that follow it. Events that have piled up go in one write."""
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        texts = [renderer.stream(accepted), renderer.stream(event)]
        while isinstance(event, Delta):
            if self._events.empty() or len(texts) >= _EVENTS_PER_WRITE:
                await send({"type": "http.response.body", "body": "".join(texts).encode(), "more_body": True})
                texts = []
                if not self._events.empty():  # `send` needn't yield, and neither would `_next`
                    await asyncio.sleep(0)
            texts.append(renderer.stream(event := await self._next()))
        await send({"type": "http.response.body", "body": "".join(texts).encode()})

    async def _next(self) -> Event:
        event = await self._events.get()
        if isinstance(event, ApiError):
            self._outcome = outcome_of(event)
        elif isinstance(event, RequestOutput):
            self._outcome = "completed"
        return event
