"""Turns one request's tokens into the server's events. It runs on the scheduler's thread."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from kogtune.engine.runtime.core import EngineCore
from kogtune.engine.runtime.reply import ReplyBuilder
from kogtune.engine.runtime.request import Request
from kogtune.engine.runtime.scheduler import RunInfo, Token
from kogtune.engine.text.fragments import Fragment
from kogtune.server.calls import ToolCall, ToolParser
from kogtune.server.events import Chat, Delta, ParsedRequest, RequestOutput
from kogtune.server.output import OutputParser


class OutputProcessor:
    """Detokenizes, finds stop strings and tool calls, and aborts the request once either has ended the reply."""

    def __init__(
        self,
        core: EngineCore,
        parsed: ParsedRequest,
        request: Request,
        tools: ToolParser,
        emit: Callable[[Delta], object],
    ) -> None:
        self._scheduler, self._tokenizer = core.scheduler, core.target.tokenizer
        self._request, self._tools, self._emit = request, tools, emit
        self._builder, self._parser = ReplyBuilder(core, request), OutputParser(parsed.stop, tools)
        self._special_tokens = self._tokenizer.special_tokens | request.sampler.end_tokens
        self._takes_one_call = isinstance(parsed.prompt, Chat) and not parsed.prompt.parallel_tool_calls
        self._has_called = False
        self._is_plain = not parsed.stop and not tools.markers  # the parsers would pass all text through

    def push(self, token: Token) -> None:
        text = self._builder.push(token)
        if self._is_plain:
            if text:
                self._emit(Delta(text, len(self._builder.tokens)))
            return
        spelled = self._tokenizer.spell([token.id]) if token.id in self._special_tokens else ""
        self._emit_all(self._parser.push([Fragment(text), Fragment(spelled, is_special=True)]))
        if self._has_stopped:
            self._scheduler.abort(self._request)

    def finish(self, run: Future[RunInfo], setup: dict[str, Any]) -> RequestOutput:
        """Emit whatever the parsers held back, and return the last event."""
        self._emit_all(self._parser.finish())
        reply = self._builder.build(run)
        if self._has_stopped or reply.finish_reason == "stop":
            return RequestOutput("tool_calls" if self._has_called else "stop", reply, setup)
        return RequestOutput(reply.finish_reason, reply, setup)

    @property
    def _has_stopped(self) -> bool:
        return self._parser.has_stopped or (self._has_called and self._takes_one_call)

    def _emit_all(self, contents: Iterable[str | ToolCall]) -> None:
        for content in contents:
            if self._has_called and self._takes_one_call:
                return
            is_call = isinstance(content, ToolCall)
            self._emit(Delta(content, len(self._builder.tokens), self._tools.new_call_id() if is_call else None))
            self._has_called |= is_call
