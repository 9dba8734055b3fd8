"""The items of a Responses request's `input`."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from kogtune.engine.runtime.request import TOO_LONG
from kogtune.server.blocks import history
from kogtune.server.blocks.tagged import by_type, text_as
from kogtune.server.body import Fields
from kogtune.server.errors import ApiError
from kogtune.server.responses.store import NOT_STORED, ResponseStore

MAX_REFERENCED_BYTES = 16 << 20  # or a small body could name one large item thousands of times


class TextPart(Fields):
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


_PARTS = dict.fromkeys(("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"), TextPart)
TextParts = Annotated[list[Annotated[TextPart, by_type("parts", _PARTS)]], Field(fail_fast=True), text_as("text")]


def _text(parts: list[TextPart] | None) -> str:
    return "\n".join(part.text for part in parts or ())


class MessageItem(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: TextParts

    def message(self) -> history.Message:
        return history.text_message("system" if self.role == "developer" else self.role, _text(self.content))


class FunctionCall(Fields):
    call_id: str
    name: str
    arguments: str

    def message(self) -> history.Message:
        return history.call_message(self.call_id, self.name, self.arguments)


class FunctionCallOutput(Fields):
    call_id: str
    output: TextParts

    def message(self) -> history.Message:
        return history.result_message(self.call_id, _text(self.output))


class ReasoningItem(Fields):
    """Clients differ in which of these fields they keep."""

    id: str | None = None
    content: TextParts | None = None
    encrypted_content: str | None = None
    summary: TextParts | None = None

    @property
    def text(self) -> str:
        return _text(self.content) or history.unpack_thoughts(self.encrypted_content) or _text(self.summary)

    def message(self) -> history.Message:
        return history.thought_message(self.text)


class ItemReference(Fields):
    id: str


def _typed(item: object) -> object:
    """A message and a reference may both leave out their type."""
    if isinstance(item, dict) and not item.get("type") and item.keys() - {"type"} == {"id"}:
        return item | {"type": "item_reference"}
    return item


_ITEMS: dict[str, type[Fields]] = {
    "message": MessageItem,
    "function_call": FunctionCall,
    "function_call_output": FunctionCallOutput,
    "reasoning": ReasoningItem,
    "item_reference": ItemReference,
}
Item = Annotated[
    MessageItem | FunctionCall | FunctionCallOutput | ReasoningItem | ItemReference,
    by_type("items", _ITEMS, default="message"),
    BeforeValidator(_typed),
]


def messages_of(items: Iterable[Item], store: ResponseStore) -> Iterator[history.Message]:
    """Yield a message for each item. An item that has only its id is read from the store."""
    referenced_bytes = 0
    for index, item in enumerate(items):
        if (item_id := _bare_id(item)) and (stored := store.item(item_id)):
            if (referenced_bytes := referenced_bytes + len(stored)) > MAX_REFERENCED_BYTES:
                message = f"{TOO_LONG}: the items that it refers to are over {MAX_REFERENCED_BYTES:,} bytes"
                raise ApiError(400, message, "input", "context_length_exceeded")
            yield json.loads(stored)
        elif isinstance(item, ItemReference):
            param = f"input[{index}]"
            raise ApiError(
                404, f"{param}: the response with the item {item.id[:100]!r} isn't stored; {NOT_STORED}", param
            )
        else:
            yield item.message()


def _bare_id(item: Item) -> str | None:
    return item.id if isinstance(item, ItemReference) or (isinstance(item, ReasoningItem) and not item.text) else None
