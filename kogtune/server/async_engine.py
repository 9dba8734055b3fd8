"""The scheduler's asyncio client. It admits a request, tokenizes it, submits its choices, and posts its events."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

from kogtune.engine.errors import ConstraintError, first_line
from kogtune.engine.runtime.core import EngineCore
from kogtune.engine.runtime.scheduler import RunInfo, Token
from kogtune.server.errors import ApiError
from kogtune.server.events import Accepted, Event, ParsedRequest
from kogtune.server.handoff import Handoff, Post
from kogtune.server.health import Health
from kogtune.server.input_processor import Choice, InputProcessor, constraint_refusal, may_need_grammar
from kogtune.server.metrics import Metrics
from kogtune.server.output_processor import OutputProcessor
from kogtune.version import installed_version

log = logging.getLogger("kogtune")

Result = TypeVar("Result")

_TOKENIZING_THREADS = 2  # one long prompt doesn't block the others, and many can't multiply the memory in use
_COMPILING_THREADS = 4  # for requests with a grammar, which may take seconds to compile


class AsyncEngine:
    """Wraps an `EngineCore`. Once the server runs, only the event loop may call its methods."""

    def __init__(
        self, core: EngineCore, names: Sequence[str], queue_limit: int, separate_reasoning: bool = False
    ) -> None:
        """Warm the engine up, and raise unless it can make a token. `queue_limit` choices may wait behind a batch."""
        self.core, self._queue_limit = core, queue_limit
        self.inputs = InputProcessor(core.target, names, separate_reasoning)
        self.quantization = core.target.key(1).quantization
        self._tokenizing = ThreadPoolExecutor(_TOKENIZING_THREADS, "kogtune-tokenizer")
        self._compiling = ThreadPoolExecutor(_COMPILING_THREADS, "kogtune-grammar")
        self._admitted: dict[asyncio.Task[Any], int] = {}  # each request's places in the batch and the queue
        self._handoff, self._is_closed = Handoff(), False
        self.health = Health(core)
        self.metrics = Metrics(
            lambda: len(self._admitted), lambda: self.health.fault is None, core.scheduler.stats, self._info
        )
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
            "speculate": str(self.core.target.options.speculate),
            "quantization": self.quantization,
            "random_weights": self.core.target.source.random_weights,
        }

    def require_room(self) -> None:
        if self._free_places <= 0:
            message = f"the queue of {self._queue_limit} requests is full; try again shortly"
            raise ApiError(429, message, code="queue_full")

    def submit(self, parse: Callable[[], ParsedRequest], post: Post) -> asyncio.Task[None]:
        """Admit a request, and pass its events to `post` on the event loop. Cancelling the task aborts the request.

        `parse` runs on a worker thread, as a large body would stall the other streams.
        """
        self.require_room()
        return self._admit(self._serve(parse, post))

    async def use_tokenizer(self, work: Callable[[InputProcessor], Result]) -> Result:
        """Admit a request that needs no reply from the model, and do its work on a tokenizer thread."""

        async def run() -> Result:
            try:
                return await asyncio.wrap_future(self._tokenizing.submit(work, self.inputs))
            except (Exception, asyncio.CancelledError) as error:
                raise _api_error(error) from None

        self.require_room()
        return await self._admit(run())

    async def abort_all(self) -> None:
        """Abort every request, and tell its client that the server is stopping."""
        for task in (tasks := list(self._admitted)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def close(self) -> None:
        self._is_closed = True
        self._tokenizing.shutdown()
        self._compiling.shutdown()
        self.core.close()

    def _info(self) -> dict[str, str]:
        device = self.core.target.placement.device
        return {
            "version": installed_version(),
            "model": self.inputs.names[0].encode(errors="replace").decode(),  # a path may hold bytes that aren't text
            "card": device.name,
            "driver": device.driver or "",
            "backend": self.core.backend.name,
            "kernel": self.core.backend.version(),
            "config_source": self.core.config.in_use.source,
        }

    @property
    def _free_places(self) -> int:
        return self.core.target.placement.max_batch + self._queue_limit - sum(self._admitted.values())

    def _admit(self, work: Coroutine[None, None, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._admitted[task] = 1
        task.add_done_callback(self._admitted.pop)
        return task

    async def _serve(self, parse: Callable[[], ParsedRequest], post: Post) -> None:
        loop = asyncio.get_running_loop()
        try:
            parsed, choices = await loop.run_in_executor(self._tokenizing, self._prepare, parse)
            choices = choices or await loop.run_in_executor(self._compiling, self.inputs.choices, parsed)
            prompt_tokens = sum(len(choice.request.prompt) for choice in choices[:: parsed.n])
            post(Accepted(parsed, self.inputs.model_name(parsed.model), prompt_tokens, self.core.target.tokenizer))
            await self._run(parsed, choices, post)
        except Exception as error:
            post(_api_error(error))
        except asyncio.CancelledError as error:
            post(_api_error(error))
            raise

    def _prepare(self, parse: Callable[[], ParsedRequest]) -> tuple[ParsedRequest, list[Choice] | None]:
        """Parse a request, and tokenize it unless that includes compiling a grammar."""
        parsed = parse()
        return parsed, None if may_need_grammar(parsed) else self.inputs.choices(parsed)

    async def _run(self, parsed: ParsedRequest, choices: list[Choice], post: Post) -> None:
        """Submit the choices, and post their events until the last. The scheduler never waits for the client.

        At most a batch of them is with the scheduler at a time, so that other requests get their turn in between.
        """
        task, unsubmitted, ends = asyncio.current_task(), deque(choices), asyncio.Queue[Event]()
        assert task
        self._admitted[task] = min(len(choices), self.core.target.placement.max_batch, 1 + self._free_places)
        start = partial(self._start, parsed, self._handoff.wrap(post), self._handoff.wrap(ends.put_nowait))
        try:
            for _ in range(self._admitted[task]):
                start(unsubmitted.popleft())
            for _ in choices:
                if isinstance(end := await ends.get(), ApiError):
                    raise end
                post(end)
                if unsubmitted:
                    start(unsubmitted.popleft())
                else:
                    self._admitted[task] -= 1
        finally:
            for choice in reversed(choices):  # the waiting ones first, so that none of them starts
                self.core.scheduler.abort(choice.request)

    def _start(self, parsed: ParsedRequest, emit: Post, emit_end: Post, choice: Choice) -> None:
        processor = OutputProcessor(self.core, parsed, choice, emit)

        def on_token(token: Token) -> None:
            self.health.record_success()
            processor.push(token)

        def on_end(run: Future[RunInfo]) -> None:  # this runs even if the client has left, so no fault goes unseen
            if not run.cancelled() and not self._is_closed:
                emit_end(self._last_event(parsed, choice, processor, run))

        self.core.scheduler.submit(choice.request, on_token).add_done_callback(on_end)

    def _last_event(
        self, parsed: ParsedRequest, choice: Choice, processor: OutputProcessor, run: Future[RunInfo]
    ) -> Event:
        try:
            run.result()
            output = processor.finish(run, self.setup)
        except ConstraintError as error:  # the request's fault, not the engine's
            return constraint_refusal(parsed, error)
        except Exception as error:
            self.health.record_failure(error)
            return ApiError(500, f"the engine failed: {first_line(error)}", code="engine_fault")
        self.metrics.count_reply(len(choice.request.prompt), output.reply)
        return output


def _api_error(error: BaseException) -> ApiError:
    """Return what the client is told of an error. An unexpected one is logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, asyncio.CancelledError):
        return ApiError(503, "the server is shutting down")  # or the client has left, and won't read this
    log.error("A request failed with %s.", type(error).__name__)  # its message could quote the prompt
    return ApiError(500, f"the server failed on this request ({type(error).__name__})")
