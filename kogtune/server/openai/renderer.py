"""Renders a request's events as the bodies and stream chunks of chat completions and completions.

Every token makes a chunk, so JSON is put together as text, and only the parts that change are encoded.
"""

import json
import secrets
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any

from kogtune.engine.sampling.logprobs import TokenLogprobs
from kogtune.server.errors import ApiError
from kogtune.server.events import Accepted, Delta, Event, Renderer, RequestOutput
from kogtune.server.openai.logprobs import TextOffsets, chat_logprobs, completion_logprobs
from kogtune.server.openai.requests import OpenAIRequest
from kogtune.server.parts import UNREPAIRABLE, Arguments, Call, CallEnd, CallStart, Part, Text, Thought, fold

Json = dict[str, Any]

_DONE = "data: [DONE]\n\n"


class _OpenAIRenderer(Renderer):
    """What the two routes share: the header, the list of choices, and the usage."""

    _no_content: str  # the content of a chunk that has only logprobs or a finish reason

    def __init__(self, accepted: Accepted, id_prefix: str, kind: str) -> None:
        assert isinstance(accepted.request, OpenAIRequest)
        self._request, self._prompt_tokens = accepted.request, accepted.prompt_tokens
        self._tokenizer = accepted.tokenizer
        reply_id = f"{id_prefix}-{secrets.token_hex(12)}"
        self._header = _fields(id=reply_id, object=kind, created=int(time.time()), model=accepted.model_name)
        # With `include_usage`, the protocol has this key in every chunk, and null in all but the last.
        self._no_usage = ', "usage": null' if self._request.final_usage else ""
        self._reply_tokens = [0] * self._request.choices
        self._outputs: list[RequestOutput] = []

    def whole(self, deltas: Sequence[Delta], outputs: Sequence[RequestOutput]) -> str:
        grouped: list[list[Delta]] = [[] for _ in outputs]
        for delta in deltas:
            grouped[delta.index].append(delta)
        choices = ", ".join(map(self._whole_choice, grouped, outputs))
        ending = _fields(usage=self._usage(outputs), kogtune=_extension(outputs[0]))
        return f'{{{self._header}, "choices": [{choices}], {ending}}}'

    def stream(self, event: Event) -> str:
        if isinstance(event, Delta):
            return self._delta_chunk(event)
        if isinstance(event, RequestOutput):
            return self._last_chunks(event)
        if isinstance(event, ApiError):
            return f"data: {json.dumps(event.to_json())}\n\n{_DONE}"
        return self._first_chunks()

    @abstractmethod
    def _whole_content(self, parts: list[Part]) -> str:
        """Return the fields that hold a whole choice's content."""

    @abstractmethod
    def _delta_content(self, delta: Delta) -> str | None:
        """Return the fields that hold a chunk's content, or None if the client isn't sent this part."""

    @abstractmethod
    def _logprobs(self, index: int, deltas: Sequence[Delta], last: Sequence[TokenLogprobs] = ()) -> str:
        """Return the `logprobs` of a choice's next deltas, and of the tokens after them."""

    def _first_chunks(self) -> str:
        return ""

    def _whole_choice(self, deltas: list[Delta], output: RequestOutput) -> str:
        has_logprobs = self._request.params.logprobs is not None
        logprobs = self._logprobs(output.index, deltas, output.logprobs) if has_logprobs else "null"
        content = self._whole_content([delta.part for delta in deltas])
        return _choice(output.index, content, logprobs, json.dumps(output.finish_reason))

    def _delta_chunk(self, delta: Delta) -> str:
        if (content := self._delta_content(delta)) is None and not delta.logprobs:
            return ""
        logprobs = self._logprobs(delta.index, [delta]) if delta.logprobs else "null"
        usage = self._running_usage(delta) if self._request.running_usage else self._no_usage
        return self._chunk(_choice(delta.index, content or self._no_content, logprobs), usage)

    def _last_chunks(self, output: RequestOutput) -> str:
        logprobs = self._logprobs(output.index, [], output.logprobs) if output.logprobs else "null"
        choice = _choice(output.index, self._no_content, logprobs, json.dumps(output.finish_reason))
        text = self._chunk(choice, f"{self._no_usage}, {_fields(kogtune=_extension(output))}")
        self._outputs.append(output)
        if len(self._outputs) < self._request.choices:
            return text
        if self._request.final_usage:
            text += self._chunk("", f", {_fields(usage=self._usage(self._outputs))}")
        return text + _DONE

    def _chunk(self, choice: str, ending: str) -> str:
        return f'data: {{{self._header}, "choices": [{choice}]{ending}}}\n\n'

    def _running_usage(self, delta: Delta) -> str:
        self._reply_tokens[delta.index] = delta.reply_tokens
        prompt, reply = self._prompt_tokens, sum(self._reply_tokens)
        counts = f'"prompt_tokens": {prompt}, "completion_tokens": {reply}, "total_tokens": {prompt + reply}'
        return f', "usage": {{{counts}}}'

    def _usage(self, outputs: Sequence[RequestOutput]) -> Json:
        """Count each prompt once, however many choices it has."""
        prompt, reply = self._prompt_tokens, sum(len(it.reply.token_ids) for it in outputs)
        cached = sum(it.reply.cached_tokens for it in outputs if it.index % self._request.n == 0)
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}
        if reasoning := sum(it.reasoning_tokens for it in outputs):
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage | {"prompt_tokens_details": {"cached_tokens": cached}}


class ChatRenderer(_OpenAIRenderer):
    _no_content = '"delta": {}'

    def __init__(self, accepted: Accepted) -> None:
        super().__init__(
            accepted, "chatcmpl", "chat.completion.chunk" if accepted.request.stream else "chat.completion"
        )
        self._calls = Counter[int]()  # by choice, including the open one

    def _first_chunks(self) -> str:
        role = _fields(delta={"role": "assistant", "content": ""})
        return "".join(self._chunk(_choice(at, role, "null"), self._no_usage) for at in range(self._request.choices))

    def _whole_content(self, parts: list[Part]) -> str:
        blocks = fold(parts)
        text = "".join(it.text for it in blocks if isinstance(it, Text))
        message: Json = {"role": "assistant", "content": text}
        if self._request.include_reasoning and (thoughts := [it.text for it in blocks if isinstance(it, Thought)]):
            message["reasoning_content"] = "".join(thoughts)
        if calls := [_call(it.id, it.name, it.arguments) for it in blocks if isinstance(it, Call) and it.is_complete]:
            message |= {"content": text or None, "tool_calls": calls}
        return _fields(message=message)

    def _delta_content(self, delta: Delta) -> str | None:
        part = delta.part
        if isinstance(part, Text):
            return f'"delta": {{"content": {json.dumps(part.text)}}}'
        if isinstance(part, Thought) and self._request.include_reasoning:
            return f'"delta": {{"reasoning_content": {json.dumps(part.text)}}}'
        if isinstance(part, CallStart):
            self._calls[delta.index] += 1
            return self._call_content(delta.index, _fields(**_call(part.id, part.name, "")))
        if isinstance(part, CallEnd) and not part.is_complete:
            part = Arguments(UNREPAIRABLE)
        if isinstance(part, Arguments):
            return self._call_content(delta.index, f'"function": {{"arguments": {json.dumps(part.text)}}}')
        return None

    def _call_content(self, index: int, fields: str) -> str:
        return f'"delta": {{"tool_calls": [{{"index": {self._calls[index] - 1}, {fields}}}]}}'

    def _logprobs(self, index: int, deltas: Sequence[Delta], last: Sequence[TokenLogprobs] = ()) -> str:
        return chat_logprobs(self._tokenizer, [*(token for delta in deltas for token in delta.logprobs), *last])


class CompletionRenderer(_OpenAIRenderer):
    _no_content = '"text": ""'

    def __init__(self, accepted: Accepted) -> None:
        super().__init__(accepted, "cmpl", "text_completion")
        self._offsets = [TextOffsets(self._tokenizer) for _ in range(self._request.choices)]

    def _whole_content(self, parts: list[Part]) -> str:
        return _fields(text="".join(map(_text, parts)))

    def _delta_content(self, delta: Delta) -> str:
        return f'"text": {json.dumps(_text(delta.part))}'

    def _logprobs(self, index: int, deltas: Sequence[Delta], last: Sequence[TokenLogprobs] = ()) -> str:
        offsets, tokens, starts = self._offsets[index], list[TokenLogprobs](), list[int]()
        for it in deltas:
            tokens += it.logprobs
            starts += (
                offsets.of_reply(it.logprobs) if it.reply_tokens else offsets.of_prompt(it.logprobs, _text(it.part))
            )
        return completion_logprobs(self._tokenizer, [*tokens, *last], starts + offsets.of_reply(last))


def _text(part: Part) -> str:
    assert isinstance(part, Text)  # a plain prompt's reply has neither calls nor separate thoughts
    return part.text


def _fields(**fields: object) -> str:
    """Return the JSON of an object's fields, without its braces."""
    return json.dumps(fields)[1:-1]


def _choice(index: int, content: str, logprobs: str, finish_reason: str = "null") -> str:
    return f'{{"index": {index}, {content}, "logprobs": {logprobs}, "finish_reason": {finish_reason}}}'


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _extension(output: RequestOutput) -> Json:
    """Return the `kogtune` object that is added to OpenAI's format."""
    names = "queue_ms", "first_token_ms", "tokens_per_s", "steps", "drafted_tokens"
    return output.setup | {name: getattr(output.reply, name) for name in names}
