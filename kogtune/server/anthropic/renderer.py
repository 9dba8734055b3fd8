"""Renders a request's events as a Messages reply, or as its stream."""

import json
import secrets
from collections.abc import Sequence
from typing import Any

from kogtune.engine.sampling.logprobs import TokenLogprobs
from kogtune.server.anthropic.errors import error_body
from kogtune.server.anthropic.requests import MessagesRequest
from kogtune.server.blocks.history import pack_thoughts
from kogtune.server.blocks.json_text import JsonText, json_array, json_object, server_sent_event
from kogtune.server.blocks.renderer import BlockRenderer, Opening, is_cut_short
from kogtune.server.errors import ApiError
from kogtune.server.events import Accepted, Delta, Event, RequestOutput
from kogtune.server.parts import Block, Call, CallStart, Text, Thought

_AMPLE_TOKENS = 1024  # with more than this left of max_tokens, a call is unlikely to be cut short
_PIECES_PER_PING = 16  # while a block is held back, so that the connection doesn't look idle
_DELTAS = {
    Text: ("text_delta", "text"),
    Thought: ("thinking_delta", "thinking"),
    CallStart: ("input_json_delta", "partial_json"),
}


class MessagesRenderer(BlockRenderer):
    """Streams a call as it is written, unless it may well be cut short. Then it is held back until it is complete.

    A stream can't take a block back, and clients parse half of a call's JSON into an input that looks whole. So if a
    call that is being streamed isn't finished, the stream has to fail.
    """

    def __init__(self, accepted: Accepted) -> None:
        super().__init__()
        assert isinstance(accepted.request, MessagesRequest)
        self._request, self._prompt_tokens = accepted.request, accepted.prompt_tokens
        self._header = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "model": accepted.model_name}
        self._content: list[JsonText] = []  # the blocks that have ended
        self._delta_start = ""  # the open block's delta event, up to its text
        self._is_held = self._has_failed = False
        self._tokens_left = 0  # of max_tokens, in a stream

    def stream(self, event: Event) -> str:
        if isinstance(event, Delta):
            self._tokens_left = (self._request.max_tokens or 0) - event.reply_tokens
        return "" if self._has_failed else super().stream(event)

    def _start(self) -> str:
        """The cached tokens aren't known yet, so `message_delta` corrects the usage."""
        message = self._message(self._usage(0, 0), stop_reason=None, stop_sequence=None)
        return server_sent_event("message_start", message=message)

    def _start_block(self, opening: Opening) -> str:
        kind, key = _DELTAS[type(opening)]
        fields = f'"type": "content_block_delta", "index": {len(self._content)}, "delta": {{"type": "{kind}", "{key}": '
        self._delta_start = f"event: content_block_delta\ndata: {{{fields}"
        if isinstance(opening, CallStart):
            is_eager = self._request.eager_streaming.get(opening.name)
            self._is_held = self._tokens_left <= _AMPLE_TOKENS if is_eager is None else not is_eager
            return "" if self._is_held else self._block_start(_tool_use(opening, "{}"))
        self._is_held = isinstance(opening, Thought) and self._request.omits_thoughts
        return self._block_start(_thinking("", "") if isinstance(opening, Thought) else _text(""))

    def _extend_block(self, text: str, logprobs: Sequence[TokenLogprobs]) -> str:
        if self._is_held:
            return "" if len(self._pieces) % _PIECES_PER_PING else server_sent_event("ping")
        return self._delta(text)

    def _end_block(self, block: Block, is_complete: bool) -> str:
        index, events = len(self._content), ""
        if isinstance(block, Text):
            self._content.append(_text(block.text))
        elif isinstance(block, Thought):
            signature = pack_thoughts(block.text if self._is_held else "")  # clients drop a block that has none
            self._content.append(_thinking("" if self._is_held else block.text, signature))
            delta = {"type": "signature_delta", "signature": signature}
            events = server_sent_event("content_block_delta", index=index, delta=delta)
        elif is_complete:
            if self._is_held:
                events = self._block_start(_tool_use(block, "{}")) + "".join(map(self._delta, self._pieces))
            self._content.append(_tool_use(block, block.arguments))
        elif self._is_held:
            return ""
        else:
            return self._fail(ApiError(500, "the model didn't finish a tool call whose input was being streamed"))
        return events + server_sent_event("content_block_stop", index=index)

    def _end(self, output: RequestOutput) -> str:
        delta = server_sent_event("message_delta", delta=self._stop(output), usage=self._final_usage(output))
        return delta + server_sent_event("message_stop")

    def _fail(self, error: ApiError) -> str:
        self._has_failed = True
        return server_sent_event("error", error=error_body(error)["error"])

    def _body(self, output: RequestOutput) -> str:
        return self._message(self._final_usage(output), **self._stop(output))

    def _block_start(self, block: JsonText) -> str:
        return server_sent_event("content_block_start", index=len(self._content), content_block=block)

    def _delta(self, text: str) -> str:
        return f"{self._delta_start}{json.dumps(text)}}}}}\n\n"

    def _message(self, usage: dict[str, Any], **stop: str | None) -> JsonText:
        return json_object(**self._header, role="assistant", content=json_array(self._content), **stop, usage=usage)

    def _stop(self, output: RequestOutput) -> dict[str, str | None]:
        if is_cut_short(output):
            is_at_limit = len(output.reply.token_ids) == self._request.max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif output.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "end_turn" if output.stop_string is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": output.stop_string if reason == "stop_sequence" else None}

    def _usage(self, cached_tokens: int, output_tokens: int) -> dict[str, Any]:
        """Anthropic's three counts of input add up to the prompt."""
        return {
            "input_tokens": self._prompt_tokens - cached_tokens,
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens,
        }

    def _final_usage(self, output: RequestOutput) -> dict[str, Any]:
        usage = self._usage(output.reply.cached_tokens, len(output.reply.token_ids))
        return usage | {"output_tokens_details": {"thinking_tokens": output.reasoning_tokens}}


def _text(text: str) -> JsonText:
    return json_object(type="text", text=text)


def _thinking(text: str, signature: str) -> JsonText:
    return json_object(type="thinking", thinking=text, signature=signature)


def _tool_use(call: Call | CallStart, arguments: str) -> JsonText:
    escaped = arguments.encode(errors="backslashreplace").decode()  # a lone surrogate becomes its JSON escape
    return json_object(type="tool_use", id=call.id, name=call.name, input=JsonText(escaped))
