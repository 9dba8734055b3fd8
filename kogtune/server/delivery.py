"""Writes one request's events to its HTTP client, and aborts the request if the client disconnects."""

import asyncio

from fastapi import Response
from starlette.types import Receive, Scope, Send

from kogtune.server.errors import ApiError
from kogtune.server.events import Accepted, Delta, Event, Protocol, Renderer, RequestOutput
from kogtune.server.metrics import Metrics, Outcome, outcome_of
from kogtune.server.request_log import note, note_replies

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would buffer the stream
]
_EVENTS_PER_WRITE = 256  # so that a client that is far behind can't hog the event loop
_MOST_LOGPROBS_ON_THE_LOOP = 64  # more tokens' worth, as of an echoed prompt, would stall the other streams


class Delivery(Response):
    """A response that sends its status only at the first token, so that an early failure isn't a 200."""

    def __init__(
        self, task: asyncio.Task[None], events: asyncio.Queue[Event], protocol: Protocol, metrics: Metrics
    ) -> None:
        """`task` is what `AsyncEngine.submit` returned, and `events` is the queue that it posts to."""
        super().__init__()
        self._task, self._events, self._protocol, self._metrics = task, events, protocol, metrics
        self._unfinished_choices = 0
        self._prompt_tokens: int | None = None
        self._outputs: list[RequestOutput] = []
        self._outcome: Outcome | None = None  # set by the last event

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the only message that can still arrive is a disconnect.
        writing, disconnect = asyncio.create_task(self._write(scope, receive, send)), asyncio.ensure_future(receive())
        try:
            done, _ = await asyncio.wait([writing, disconnect], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in (writing, disconnect, self._task):
                task.cancel()
            self._metrics.count_request(outcome := self._outcome or "cancelled")
            note(scope, outcome=outcome, prompt_tokens=self._prompt_tokens)
            note_replies(scope, self._outputs)

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = [await self._next()]
        if isinstance(accepted := events[0], Accepted):
            events.append(await self._next())
            while not self._outcome and not accepted.request.stream:
                events.append(await self._next())
        if isinstance(error := events[-1], ApiError):
            return await error.response(self._protocol.error_body)(scope, receive, send)
        assert isinstance(accepted, Accepted)
        renderer = self._protocol.renderer(accepted)
        if accepted.request.stream:
            return await self._stream(renderer, accepted, events[-1], send)
        deltas = [event for event in events if isinstance(event, Delta)]
        outputs = sorted(self._outputs, key=lambda it: it.index)
        if accepted.request.params.logprobs is None:
            body = renderer.whole(deltas, outputs)
        else:
            body = await asyncio.to_thread(renderer.whole, deltas, outputs)
        await Response(body, media_type="application/json")(scope, receive, send)

    async def _stream(self, renderer: Renderer, accepted: Accepted, event: Event, send: Send) -> None:
        """Send `event` and all that follow it. Events that have piled up go in one write."""
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        texts = [renderer.stream(accepted)]
        while True:
            is_large = isinstance(event, Delta) and len(event.logprobs) > _MOST_LOGPROBS_ON_THE_LOOP
            texts.append(await asyncio.to_thread(renderer.stream, event) if is_large else renderer.stream(event))
            if self._outcome:
                return await send({"type": "http.response.body", "body": "".join(texts).encode()})
            if self._events.empty() or len(texts) >= _EVENTS_PER_WRITE:
                await send({"type": "http.response.body", "body": "".join(texts).encode(), "more_body": True})
                texts = []
                if not self._events.empty():  # `send` needn't yield, and neither would `_next`
                    await asyncio.sleep(0)
            event = await self._next()

    async def _next(self) -> Event:
        event = await self._events.get()
        if isinstance(event, Delta):
            return event
        if isinstance(event, Accepted):
            self._unfinished_choices, self._prompt_tokens = event.request.choices, event.prompt_tokens
        elif isinstance(event, ApiError):
            self._outcome = outcome_of(event)
        else:
            self._outputs.append(event)
            self._unfinished_choices -= 1
            self._outcome = None if self._unfinished_choices else "completed"
        return event
