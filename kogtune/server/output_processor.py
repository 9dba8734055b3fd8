"""Turns one choice's tokens into the server's events. It runs on the scheduler's thread."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from kogtune.engine.runtime.core import EngineCore
from kogtune.engine.runtime.reply import ReplyBuilder
from kogtune.engine.runtime.scheduler import RunInfo, Token
from kogtune.engine.sampling.logprobs import TokenLogprobs
from kogtune.engine.text.fragments import Fragment
from kogtune.server.events import Delta, ParsedRequest, RequestOutput
from kogtune.server.input_processor import Choice
from kogtune.server.parts import Part, Text


class OutputProcessor:
    """Detokenizes, finds thoughts, calls and stop strings, and aborts the request once one has ended the reply."""

    def __init__(
        self, core: EngineCore, parsed: ParsedRequest, choice: Choice, emit: Callable[[Delta], object]
    ) -> None:
        self._scheduler, self._tokenizer, self._emit = core.scheduler, core.target.tokenizer, emit
        self._index, self._request, self._parser, self._echo = choice.index, choice.request, choice.parser, choice.echo
        self._builder, self._is_plain = ReplyBuilder(core, choice.request), choice.parser.is_plain
        self._special_tokens = self._tokenizer.special_tokens | choice.request.sampler.end_tokens
        self._is_echo_only = parsed.max_tokens == 0
        self._logprobs: tuple[TokenLogprobs, ...] = ()  # of the tokens that no delta has carried yet
        self._reasoning_tokens = 0

    def push(self, token: Token) -> None:
        if self._echo is not None:
            self._emit_prompt(self._echo, token)
            if self._is_echo_only:
                return
        text = self._builder.push(token)
        if token.logprobs:
            self._logprobs += (token.logprobs,)
        if self._is_plain:
            if text:
                self._emit_part(Text(text))
            return
        spelled = self._tokenizer.spell([token.id]) if token.id in self._special_tokens else ""
        was_thinking = self._parser.is_thinking
        self._emit_all(self._parser.push([Fragment(text), Fragment(spelled, is_special=True)]))
        self._reasoning_tokens += was_thinking or self._parser.is_thinking
        self._is_plain = self._parser.is_plain
        if self._parser.has_stopped:
            self._scheduler.abort(self._request)

    def finish(self, run: Future[RunInfo], setup: dict[str, Any]) -> RequestOutput:
        """Emit whatever the parsers held back, and return the last event."""
        parser = self._parser
        self._emit_all(parser.finish())
        reply = self._builder.build(run)
        reason: str = "length" if self._is_echo_only else reply.finish_reason
        if parser.has_stopped or reason == "stop":
            reason = "tool_calls" if parser.has_called else "stop"
        return RequestOutput(
            reason, reply, setup, self._index, parser.stop_string, self._reasoning_tokens, self._logprobs
        )

    def _emit_prompt(self, text: str, token: Token) -> None:
        unscored = TokenLogprobs(self._request.prompt[0], math.nan, ())  # nothing comes before the first token
        self._emit(Delta(Text(text), 0, self._index, (unscored, *token.prompt_logprobs) if token.logprobs else ()))
        self._echo = None

    def _emit_all(self, parts: Iterable[Part]) -> None:
        for part in parts:
            self._emit_part(part)

    def _emit_part(self, part: Part) -> None:
        self._emit(Delta(part, len(self._builder.tokens), self._index, self._logprobs))
        self._logprobs = ()
