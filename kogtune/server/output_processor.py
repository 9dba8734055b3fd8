"""Turns one request's tokens into the server's events. It runs on the scheduler's thread."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from kogtune.engine.runtime.core import EngineCore
from kogtune.engine.runtime.reply import ReplyBuilder
from kogtune.engine.runtime.request import Request
from kogtune.engine.runtime.scheduler import RunInfo, Token
from kogtune.engine.text.fragments import Fragment
from kogtune.server.events import Delta, ParsedRequest, RequestOutput
from kogtune.server.output import OutputParser
from kogtune.server.parts import Call, CallEnd, Part, Text, fold


class OutputProcessor:
    """Detokenizes, finds stop strings and tool calls, and aborts the request once either has ended the reply."""

    def __init__(
        self,
        core: EngineCore,
        parsed: ParsedRequest,
        request: Request,
        parser: OutputParser,
        emit: Callable[[Delta], object],
    ) -> None:
        self._scheduler, self._tokenizer = core.scheduler, core.target.tokenizer
        self._request, self._emit = request, emit
        self._builder, self._parser = ReplyBuilder(core, request), parser
        self._special_tokens = self._tokenizer.special_tokens | request.sampler.end_tokens
        self._call: list[Part] = []
        self._is_plain = parser.is_plain

    def push(self, token: Token) -> None:
        text = self._builder.push(token)
        if self._is_plain:
            if text:
                self._emit(Delta(text, len(self._builder.tokens)))
            return
        spelled = self._tokenizer.spell([token.id]) if token.id in self._special_tokens else ""
        self._emit_all(self._parser.push([Fragment(text), Fragment(spelled, is_special=True)]))
        if self._parser.has_stopped:
            self._scheduler.abort(self._request)

    def finish(self, run: Future[RunInfo], setup: dict[str, Any]) -> RequestOutput:
        """Emit whatever the parsers held back, and return the last event."""
        self._emit_all(self._parser.finish())
        reply = self._builder.build(run)
        if self._parser.has_stopped or reply.finish_reason == "stop":
            return RequestOutput("tool_calls" if self._parser.has_called else "stop", reply, setup)
        return RequestOutput(reply.finish_reason, reply, setup)

    def _emit_all(self, parts: Iterable[Part]) -> None:
        for part in parts:
            if isinstance(part, Text):
                self._emit(Delta(part.text, len(self._builder.tokens)))
                continue
            self._call.append(part)
            if isinstance(part, CallEnd):
                [call], self._call = fold(self._call), []
                if isinstance(call, Call) and call.is_complete:
                    self._emit(Delta(call, len(self._builder.tokens), call.id))
