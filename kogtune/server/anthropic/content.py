"""The messages of a Messages request, and their content blocks."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from kogtune.server.blocks import history
from kogtune.server.blocks.tagged import by_type, text_as
from kogtune.server.body import Fields


class ContentBlock(Fields):
    only_from: ClassVar[str | None] = None  # the role that may send it

    type: str

    @abstractmethod
    def message(self, role: str) -> history.Message: ...


class TextBlock(ContentBlock):
    text: str

    def message(self, role: str) -> history.Message:
        return history.text_message(role, self.text)


TextBlocks = Annotated[
    list[Annotated[TextBlock, by_type("blocks", {"text": TextBlock})]], Field(fail_fast=True), text_as("text")
]


class ThinkingBlock(ContentBlock):
    """This also reads `redacted_thinking`, which has nothing that another model could use."""

    only_from = "assistant"

    thinking: str = ""
    signature: str | None = None

    def message(self, role: str) -> history.Message:
        return history.thought_message(self.thinking or history.unpack_thoughts(self.signature))


class ToolUseBlock(ContentBlock):
    only_from = "assistant"

    id: str
    name: str
    input: dict[str, Any]

    def message(self, role: str) -> history.Message:
        return history.call_message(self.id, self.name, self.input)


class ToolResultBlock(ContentBlock):
    only_from = "user"

    tool_use_id: str
    content: TextBlocks | None = None
    is_error: bool | None = None

    def message(self, role: str) -> history.Message:
        text = "\n".join(block.text for block in self.content or ())
        # Chat templates have no field for a failure, so the text must say it.
        return history.result_message(self.tool_use_id, f"Error: {text}" if self.is_error else text)


_BLOCKS: dict[str, type[Fields]] = {
    "text": TextBlock,
    "thinking": ThinkingBlock,
    "redacted_thinking": ThinkingBlock,
    "tool_use": ToolUseBlock,
    "tool_result": ToolResultBlock,
}


class InputMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[ContentBlock, by_type("blocks", _BLOCKS)]], Field(fail_fast=True), text_as("text")
    ]

    @model_validator(mode="after")
    def _has_its_own_blocks(self) -> Self:
        if stray := next((block for block in self.content if block.only_from not in (None, self.role)), None):
            raise ValueError(f"a {stray.type} block must be in a message with the role {stray.only_from}")
        return self

    def messages(self) -> Iterator[history.Message]:
        return (block.message(self.role) for block in self.content or [TextBlock(type="text", text="")])
