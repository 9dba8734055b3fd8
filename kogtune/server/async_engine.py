"""The scheduler's asyncio client. It admits a request, tokenizes it, submits it, and posts its events."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any

from kogtune.engine.errors import ContextError, KogtuneError, first_line
from kogtune.engine.runtime.core import EngineCore
from kogtune.engine.runtime.request import Prompt, Request, make_request
from kogtune.engine.runtime.scheduler import RunInfo, Token
from kogtune.engine.text.thoughts import find_thoughts
from kogtune.server.errors import ApiError, unsupported
from kogtune.server.events import Accepted, Chat, Event, ParsedRequest
from kogtune.server.handoff import Handoff, Post
from kogtune.server.health import Health
from kogtune.server.metrics import Metrics
from kogtune.server.output import OutputParser
from kogtune.server.output_processor import OutputProcessor
from kogtune.server.tools.choice import ToolChoice
from kogtune.server.tools.registry import format_for

log = logging.getLogger("kogtune")

_TOKENIZING_THREADS = 2  # one long prompt doesn't block the others, and many can't multiply the memory in use


class AsyncEngine:
    """Wraps an `EngineCore`. Once the server runs, only the event loop may call `submit` and `abort_all`."""

    def __init__(self, core: EngineCore, name: str | None, queue_limit: int) -> None:
        """Warm the engine up, and raise unless it can make a token. `queue_limit` requests may wait behind a batch."""
        self.core, self.name, self._queue_limit = core, name or core.target.source.name, queue_limit
        self.quantization = core.target.key(1).quantization
        self._format = format_for(core.target.tokenizer.tool_template)
        self._tokenizing = ThreadPoolExecutor(_TOKENIZING_THREADS, "kogtune-tokenizer")
        self._admitted: set[asyncio.Task[None]] = set()
        self._handoff, self._is_closed = Handoff(), False
        self.health = Health(core)
        self.metrics = Metrics(lambda: len(self._admitted), lambda: self.health.fault is None, core.scheduler.stats)
        core.scheduler.warm_up().result()
        self.health.check().result()

    @property
    def setup(self) -> dict[str, Any]:
        """The backend and config in use, as responses show them."""
        return {
            "backend": self.core.backend.name,
            "config_source": self.core.config.in_use.source,
            "config": asdict(self.core.backend.config),
            "max_batch": self.core.target.placement.max_batch,
            "quantization": self.quantization,
            "random_weights": self.core.target.source.random_weights,
        }

    def require_name(self, name: str) -> None:
        if name != self.name:
            raise ApiError(404, f"this server has {self.name!r}, not {name[:100]!r}", "model", "model_not_found")

    def require_room(self) -> None:
        if len(self._admitted) >= self.core.target.placement.max_batch + (limit := self._queue_limit):
            raise ApiError(429, f"the queue of {limit} requests is full; try again shortly", code="queue_full")

    def submit(self, parse: Callable[[], ParsedRequest], post: Post) -> asyncio.Task[None]:
        """Admit a request, and pass its events to `post` on the event loop. Cancelling the task aborts the request.

        `parse` runs on a worker thread, as a large body would stall the other streams.
        """
        self.require_room()
        task = asyncio.create_task(self._serve(parse, post))
        self._admitted.add(task)
        task.add_done_callback(self._admitted.discard)
        return task

    def tokenize(self, parsed: ParsedRequest) -> tuple[Request, OutputParser]:
        """Return the scheduler's request, and the parser for the reply's tool calls."""
        self.require_name(parsed.model or self.name)
        if not isinstance(chat := parsed.prompt, Chat):
            return self._make_request(parsed, chat, "prompt", {}), OutputParser(parsed.stop)
        has_past_calls = any(message.get("tool_calls") or message["role"] == "tool" for message in chat.messages)
        if (chat.tools or has_past_calls) and not self._format:
            raise unsupported("tools", "this model's chat template has no format for them that kogtune reads")
        messages = self._format.arranged(chat.messages) if self._format else chat.messages
        variables = {**chat.template_variables, **({"tools": chat.tools} if chat.tools else {})}
        request = self._make_request(parsed, messages, "messages", variables)
        if not (self._format and chat.tools):
            return request, OutputParser(parsed.stop)
        calls = self._format.parser(chat.tools, ToolChoice(parallel=chat.parallel_tool_calls))
        return request, OutputParser(parsed.stop, calls, find_thoughts(self.core.target.tokenizer, request.prompt))

    async def abort_all(self) -> None:
        """Abort every request, and tell its client that the server is stopping."""
        for task in (tasks := list(self._admitted)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def close(self) -> None:
        self._is_closed = True
        self._tokenizing.shutdown()
        self.core.close()

    def _make_request(self, parsed: ParsedRequest, prompt: Prompt, field: str, variables: dict[str, Any]) -> Request:
        settings = parsed.max_tokens, parsed.params, parsed.ignore_eos, variables, parsed.cache_key
        try:
            return make_request(self.core.target, prompt, *settings)
        except ContextError as error:
            raise ApiError(400, str(error), field, "context_length_exceeded") from None
        except KogtuneError as error:
            raise ApiError(400, str(error)) from None

    async def _serve(self, parse: Callable[[], ParsedRequest], post: Post) -> None:
        loop = asyncio.get_running_loop()
        try:
            parsed, request, tools = await loop.run_in_executor(self._tokenizing, self._prepare, parse)
            post(Accepted(parsed, self.name, len(request.prompt)))
            await self._run(parsed, request, tools, post)
        except ApiError as error:
            post(error)
        except Exception as error:  # its message isn't logged, as it could quote the prompt
            log.error("A request failed with %s.", type(error).__name__)
            post(ApiError(500, f"the server failed on this request ({type(error).__name__})"))
        except asyncio.CancelledError:
            post(ApiError(503, "the server is shutting down"))  # or the client has left, and won't read this
            raise

    def _prepare(self, parse: Callable[[], ParsedRequest]) -> tuple[ParsedRequest, Request, OutputParser]:
        return (parsed := parse()), *self.tokenize(parsed)

    async def _run(self, parsed: ParsedRequest, request: Request, tools: OutputParser, post: Post) -> None:
        """Submit the request, and post its events until the last. The scheduler never waits for the client."""
        last: asyncio.Queue[Event] = asyncio.Queue()
        processor = OutputProcessor(self.core, parsed, request, tools, self._handoff.wrap(post))

        def on_token(token: Token) -> None:
            self.health.record_success()
            processor.push(token)

        run = self.core.scheduler.submit(request, on_token)
        run.add_done_callback(partial(self._finish, request, processor, self._handoff.wrap(last.put_nowait)))
        try:
            post(await last.get())
        finally:
            self.core.scheduler.abort(request)

    def _finish(self, request: Request, processor: OutputProcessor, emit: Post, run: Future[RunInfo]) -> None:
        """Emit a request's last event. This runs even if the client has left, so that no fault goes unseen."""
        if run.cancelled() or self._is_closed:
            return
        try:
            run.result()
            output = processor.finish(run, self.setup)
        except Exception as error:
            self.health.record_failure(error)
            emit(ApiError(500, f"the engine failed: {first_line(error)}", code="engine_fault"))
            return
        self.metrics.count_reply(len(request.prompt), output.reply)
        emit(output)
