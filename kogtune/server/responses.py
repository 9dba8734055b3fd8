"""A reply in OpenAI's shapes: whole, or as the chunks of a stream."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from kogtune.server.calls import ToolCall
from kogtune.server.model import Delta, ParsedRequest, RequestOutput

Json = dict[str, Any]


class Shapes:
    def __init__(self, parsed: ParsedRequest, model_name: str) -> None:
        self._is_chat, self._options = parsed.body.is_chat, parsed.body.stream_options
        self._prompt_tokens, self._calls, self._tools = len(parsed.request.prompt), 0, parsed.tools
        chat = "chat.completion.chunk" if parsed.body.stream else "chat.completion"
        prefix, kind = ("chatcmpl", chat) if self._is_chat else ("cmpl", "text_completion")
        self._heading: Json = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": model_name,
        }
        if self._options.include_usage:  # the protocol has it in every chunk, and null in all but the last
            self._heading["usage"] = None

    def whole(self, deltas: Sequence[Delta], output: RequestOutput) -> Json:
        text = "".join(delta.content for delta in deltas if isinstance(delta.content, str))
        calls = [self._call(delta.content) for delta in deltas if isinstance(delta.content, ToolCall)]
        message = {"role": "assistant"} | (
            {"content": text or None, "tool_calls": calls} if calls else {"content": text}
        )
        choice = {"message": message} if self._is_chat else {"text": text}
        return self._with(choice, output.reason) | {"usage": self._final_usage(output), "kogtune": _speed(output)}

    def opening(self) -> Iterator[Json]:
        if self._is_chat:
            yield self._with({"delta": {"role": "assistant", "content": ""}})

    def chunk(self, delta: Delta) -> Json:
        if isinstance(delta.content, ToolCall):
            chunk = self._with({"delta": {"tool_calls": [{"index": self._calls, **self._call(delta.content)}]}})
            self._calls += 1
        else:
            chunk = self._with({"delta": {"content": delta.content}} if self._is_chat else {"text": delta.content})
        return chunk | {"usage": self._usage(delta.tokens)} if self._options.continuous_usage_stats else chunk

    def closing(self, output: RequestOutput) -> Iterator[Json]:
        yield self._with({"delta": {}} if self._is_chat else {"text": ""}, output.reason) | {"kogtune": _speed(output)}
        if self._options.include_usage:
            yield self._heading | {"choices": [], "usage": self._final_usage(output)}

    def _with(self, choice: Json, finish_reason: str | None = None) -> Json:
        return self._heading | {"choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": finish_reason}]}

    def _usage(self, tokens: int) -> Json:
        prompt = self._prompt_tokens
        return {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens}

    def _final_usage(self, output: RequestOutput) -> Json:
        reply = output.reply
        return self._usage(len(reply.token_ids)) | {"prompt_tokens_details": {"cached_tokens": reply.cached_tokens}}

    def _call(self, call: ToolCall) -> Json:
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": self._tools.new_call_id(), "type": "function", "function": function}


def _speed(output: RequestOutput) -> Json:
    return output.setup | {"first_token_ms": output.reply.first_token_ms, "tokens_per_s": output.reply.tokens_per_s}
