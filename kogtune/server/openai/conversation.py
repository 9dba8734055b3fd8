"""The fields of a chat request that make up its prompt: the messages, the tools, and the template's variables."""

import inspect
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from kogtune.server.body import MAX_ITEMS, Body, Fields
from kogtune.server.events import Chat
from kogtune.server.openai.tool_choice import checked_tool, read_tool_choice
from kogtune.server.template_inputs import effort_variables, parsed_arguments
from kogtune.server.tools.choice import Tool


def _joined_parts(content: object) -> object:
    """Join a list of text parts into one string."""
    if not isinstance(content, list):
        return content
    kinds = [it.get("type") if isinstance(it, dict) else None for it in content]
    if other := next((kind for kind in kinds if kind not in ("text", "refusal", None)), None):
        raise ValueError(f"parts of type {other!r:.100} aren't supported, only text")
    texts = [it.get(kind) if kind else None for it, kind in zip(content, kinds, strict=True)]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('only parts like {"type": "text", "text": "..."} are supported')
    return "\n".join(map(str, texts))


class CalledFunction(Fields):
    name: str
    arguments: Annotated[dict[str, Any] | str, BeforeValidator(parsed_arguments)] = Field({})


class PastCall(Fields):
    id: str | None = None
    type: Annotated[Literal["function"], BeforeValidator(lambda kind: kind or "function")] = "function"
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_joined_parts)] = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = Field(None, exclude=True)  # vLLM's name for it; some clients keep an object of their own here
    refusal: str | None = Field(None, exclude=True)
    tool_calls: list[PastCall] | None = Field(None, fail_fast=True)
    tool_call_id: str | None = None
    # These would change the answer, so only their empty values are accepted.
    audio: None = None
    function_call: None = None
    images: list[Any] | None = Field(None, max_length=0)
    prefix: Literal[False] | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("content is required")
        return self

    def for_template(self) -> dict[str, Any]:
        """Return the message without its empty fields, since templates test whether a key is present."""
        filled = {key: value for key, value in self.model_dump().items() if value}
        if self.reasoning and isinstance(self.reasoning, str):
            filled.setdefault("reasoning_content", self.reasoning)
        role = "system" if self.role == "developer" else self.role
        return filled | {"role": role, "content": self.content or self.refusal or ""}


@cache
def _reserved_variables() -> set[str]:
    """Return the names that transformers would take as its own arguments, and not pass to the template."""
    from transformers import PreTrainedTokenizerBase
    from transformers.utils.chat_template_utils import render_jinja_template

    functions: list[Any] = [PreTrainedTokenizerBase.apply_chat_template, render_jinja_template]
    return {"messages", *(name for function in functions for name in inspect.signature(function).parameters)}


class TemplateVariables(Fields):
    model_config = ConfigDict(extra="allow")

    enable_thinking: bool | None = None

    @model_validator(mode="after")
    def _has_none_reserved(self) -> Self:
        if reserved := [name for name in self.model_extra or () if name in _reserved_variables()]:
            raise ValueError(f"{reserved[0]} is an argument of transformers, not a variable of the template")
        return self


class Conversation(Body):
    messages: list[Message] = Field(min_length=1, max_length=MAX_ITEMS)
    tools: list[Annotated[Tool, AfterValidator(checked_tool)]] = Field([], max_length=MAX_ITEMS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateVariables = TemplateVariables()
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @field_validator("tool_choice")
    @classmethod
    def _fits_the_tools(cls, choice: Any, field: ValidationInfo) -> Any:
        if "tools" in field.data:  # otherwise they have an error of their own
            read_tool_choice(choice, field.data["tools"])
        return choice

    @field_validator("add_generation_prompt")
    @classmethod
    def _opposes_continuing(cls, adds: bool, field: ValidationInfo) -> bool:
        if adds == field.data.get("continue_final_message"):
            raise ValueError("it must be false with continue_final_message, and true without")
        return adds

    def chat(self) -> Chat:
        tools, choice = read_tool_choice(self.tool_choice, self.tools, self.parallel_tool_calls)
        variables = {name: value for name, value in self.chat_template_kwargs if value is not None}
        return Chat(
            messages=[message.for_template() for message in self.messages],
            tools=tools,
            tool_choice=choice,
            template_variables=effort_variables(self.reasoning_effort) | variables,
            continue_final_message=self.continue_final_message,
        )
