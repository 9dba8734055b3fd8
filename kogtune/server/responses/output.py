"""The items of a response's output. Each kind writes its own stream events, and its own JSON."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from kogtune.engine.sampling.logprobs import TokenLogprobs
from kogtune.engine.text.tokenizer import Tokenizer
from kogtune.server.blocks import history
from kogtune.server.blocks.json_text import JsonText, json_array, json_object, server_sent_event
from kogtune.server.openai.logprobs import chat_logprobs
from kogtune.server.parts import UNREPAIRABLE, CallStart


class EventWriter:
    """Numbers a stream's events."""

    def __init__(self) -> None:
        self._count = 0

    def event(self, kind: str, **fields: object) -> str:
        self._count += 1
        return server_sent_event(kind, sequence_number=self._count - 1, **fields)

    def encoded(self, kind: str, fields: str) -> str:
        """Like `event`, for fields that are JSON already. Every token makes one of these."""
        self._count += 1
        return f'event: {kind}\ndata: {{"type": "{kind}", "sequence_number": {self._count - 1}, {fields}}}\n\n'


class OutputItem(ABC):
    id_prefix: ClassVar[str]

    def __init__(self, writer: EventWriter, index: int) -> None:
        self.id = f"{self.id_prefix}_{secrets.token_hex(16)}"
        self._writer, self._index = writer, index
        self._place = f'"item_id": "{self.id}", "output_index": {index}'

    def start(self) -> str:
        return self._item_event("added", self.json(None, "in_progress")) + self._start_content()

    def end(self, text: str, status: str) -> str:
        return self._end_content(text, status) + self._item_event("done", self.json(text, status))

    @abstractmethod
    def extend(self, text: str, logprobs: Sequence[TokenLogprobs]) -> str: ...

    @abstractmethod
    def json(self, text: str | None, status: str) -> JsonText:
        """Return the item. `text` is its text or arguments, or None before it has any content."""

    @abstractmethod
    def message(self, text: str) -> history.Message:
        """Return the item as a later prompt has it."""

    @abstractmethod
    def _start_content(self) -> str: ...

    @abstractmethod
    def _end_content(self, text: str, status: str) -> str: ...

    def _item_event(self, change: str, item: JsonText) -> str:
        return self._writer.event(f"response.output_item.{change}", output_index=self._index, item=item)

    def _event(self, kind: str, **fields: object) -> str:
        return self._writer.event(kind, item_id=self.id, output_index=self._index, **fields)


class _TextItem(OutputItem):
    """An item whose content is one part."""

    @abstractmethod
    def _part(self, text: str) -> JsonText: ...

    def _content(self, text: str | None) -> JsonText:
        return json_array([] if text is None else [self._part(text)])

    def _start_content(self) -> str:
        return self._part_event("added", "")

    def _part_event(self, change: str, text: str) -> str:
        return self._event(f"response.content_part.{change}", content_index=0, part=self._part(text))


class MessageOutput(_TextItem):
    id_prefix = "msg"

    def __init__(self, writer: EventWriter, index: int, tokenizer: Tokenizer) -> None:
        super().__init__(writer, index)
        self._tokenizer = tokenizer
        self._logprobs: list[str] = []

    def extend(self, text: str, logprobs: Sequence[TokenLogprobs]) -> str:
        entries = ""
        if logprobs:  # the entries are those in the one array of a chat's logprobs
            entries = chat_logprobs(self._tokenizer, logprobs).partition("[")[2].rpartition("]")[0]
            self._logprobs.append(entries)
        fields = f'{self._place}, "content_index": 0, "delta": {json.dumps(text)}, "logprobs": [{entries}]'
        return self._writer.encoded("response.output_text.delta", fields)

    def json(self, text: str | None, status: str) -> JsonText:
        return json_object(type="message", id=self.id, status=status, role="assistant", content=self._content(text))

    def message(self, text: str) -> history.Message:
        return history.text_message("assistant", text)

    def _part(self, text: str) -> JsonText:
        return json_object(type="output_text", text=text, annotations=[], logprobs=json_array(self._logprobs))

    def _end_content(self, text: str, status: str) -> str:
        done = self._event("response.output_text.done", content_index=0, text=text, logprobs=json_array(self._logprobs))
        return done + self._part_event("done", text)


class ReasoningOutput(_TextItem):
    id_prefix = "rs"

    def __init__(self, writer: EventWriter, index: int, is_packed: bool) -> None:
        super().__init__(writer, index)
        self._is_packed = is_packed

    def extend(self, text: str, logprobs: Sequence[TokenLogprobs]) -> str:
        fields = f'{self._place}, "content_index": 0, "delta": {json.dumps(text)}'
        return self._writer.encoded("response.reasoning_text.delta", fields)

    def json(self, text: str | None, status: str) -> JsonText:
        packed = {"encrypted_content": history.pack_thoughts(text)} if text and self._is_packed else {}
        content = self._content(text)
        return json_object(type="reasoning", id=self.id, status=status, summary=[], content=content, **packed)

    def message(self, text: str) -> history.Message:
        return history.thought_message(text)

    def _part(self, text: str) -> JsonText:
        return json_object(type="reasoning_text", text=text)

    def _end_content(self, text: str, status: str) -> str:
        return self._event("response.reasoning_text.done", content_index=0, text=text) + self._part_event("done", text)


class CallOutput(OutputItem):
    id_prefix = "fc"

    def __init__(self, writer: EventWriter, index: int, call: CallStart) -> None:
        super().__init__(writer, index)
        self._call = call

    def end(self, text: str, status: str) -> str:
        if status == "completed":
            return super().end(text, status)
        return self.extend(UNREPAIRABLE, ()) + super().end(text + UNREPAIRABLE, status)

    def extend(self, text: str, logprobs: Sequence[TokenLogprobs]) -> str:
        fields = f'{self._place}, "delta": {json.dumps(text)}'
        return self._writer.encoded("response.function_call_arguments.delta", fields)

    def json(self, text: str | None, status: str) -> JsonText:
        call = {"call_id": self._call.id, "name": self._call.name, "arguments": text or ""}
        return json_object(type="function_call", id=self.id, status=status, **call)

    def message(self, text: str) -> history.Message:
        return history.call_message(self._call.id, self._call.name, text)

    def _start_content(self) -> str:
        return ""

    def _end_content(self, text: str, status: str) -> str:
        if status != "completed":
            return ""
        return self._event("response.function_call_arguments.done", name=self._call.name, arguments=text)
