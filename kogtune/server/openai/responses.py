"""Renders a request's events as OpenAI's response bodies and stream chunks."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from kogtune.server.errors import ApiError
from kogtune.server.events import Accepted, Chat, Delta, Event, Renderer, RequestOutput
from kogtune.server.parts import Call

Json = dict[str, Any]


class OpenAIRenderer(Renderer):
    def __init__(self, accepted: Accepted) -> None:
        self._request, self._prompt_tokens = accepted.request, accepted.prompt_tokens
        self._is_chat, self._calls = isinstance(accepted.request.prompt, Chat), 0
        chat = "chat.completion.chunk" if self._request.stream else "chat.completion"
        prefix, kind = ("chatcmpl", chat) if self._is_chat else ("cmpl", "text_completion")
        self._header: Json = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": accepted.model_name,
        }
        self._open_header = json.dumps(self._header).removesuffix("}")
        if self._request.final_usage:  # the protocol has this key in every chunk, and null in all but the last
            self._header["usage"] = None

    def whole(self, deltas: Sequence[Delta], output: RequestOutput) -> Json:
        text = "".join(delta.content for delta in deltas if isinstance(delta.content, str))
        calls = [_call(delta.content, delta.call_id) for delta in deltas if isinstance(delta.content, Call)]
        content = {"content": text or None, "tool_calls": calls} if calls else {"content": text}
        choice = {"message": {"role": "assistant", **content}} if self._is_chat else {"text": text}
        body = self._body(choice, output.finish_reason)
        return body | {"usage": self._final_usage(output), "kogtune": _extension(output)}

    def stream(self, event: Event) -> str:
        if isinstance(event, Delta) and isinstance(event.content, str):
            return self._text_chunk(event.content, event.reply_tokens)
        text = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in self._chunks(event))
        return text + "data: [DONE]\n\n" * isinstance(event, RequestOutput | ApiError)

    def _text_chunk(self, text: str, tokens: int) -> str:
        """Return a chunk of text. Every token makes one, so only the parts that change are encoded."""
        choice = f'"delta": {{"content": {json.dumps(text)}}}' if self._is_chat else f'"text": {json.dumps(text)}'
        usage = ', "usage": null' if self._request.final_usage else ""
        if self._request.running_usage:
            prompt = self._prompt_tokens
            counts = f'"prompt_tokens": {prompt}, "completion_tokens": {tokens}, "total_tokens": {prompt + tokens}'
            usage = f', "usage": {{{counts}}}'
        choices = f'[{{"index": 0, {choice}, "logprobs": null, "finish_reason": null}}]'
        return f'data: {self._open_header}, "choices": {choices}{usage}}}\n\n'

    def _chunks(self, event: Event) -> Iterator[Json]:
        match event:
            case Delta(content=Call() as call):
                usage = {"usage": self._usage(event.reply_tokens)} if self._request.running_usage else {}
                calls = [{"index": self._calls, **_call(call, event.call_id)}]
                yield self._body({"delta": {"tool_calls": calls}}) | usage
                self._calls += 1
            case Accepted() if self._is_chat:
                yield self._body({"delta": {"role": "assistant", "content": ""}})
            case RequestOutput():
                empty: Json = {"delta": {}} if self._is_chat else {"text": ""}
                yield self._body(empty, event.finish_reason) | {"kogtune": _extension(event)}
                if self._request.final_usage:
                    yield self._header | {"choices": [], "usage": self._final_usage(event)}
            case ApiError():
                yield event.to_json()

    def _body(self, choice: Json, finish_reason: str | None = None) -> Json:
        return self._header | {"choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": finish_reason}]}

    def _usage(self, tokens: int) -> Json:
        prompt = self._prompt_tokens
        return {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens}

    def _final_usage(self, output: RequestOutput) -> Json:
        reply = output.reply
        return self._usage(len(reply.token_ids)) | {"prompt_tokens_details": {"cached_tokens": reply.cached_tokens}}


def _call(call: Call, call_id: str | None) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _extension(output: RequestOutput) -> Json:
    """Return the `kogtune` object that is added to OpenAI's format."""
    return output.setup | {name: getattr(output.reply, name) for name in ("queue_ms", "first_token_ms", "tokens_per_s")}
