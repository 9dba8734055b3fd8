"""Parses the bodies of `/v1/messages` and `/v1/messages/count_tokens`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator

from kogtune.engine.structured.constraints import Constraint
from kogtune.server.anthropic.content import InputMessage, TextBlocks
from kogtune.server.anthropic.tools import AnyTool, Choice
from kogtune.server.blocks import history
from kogtune.server.body import MAX_ITEMS, Body, Fields, Stops
from kogtune.server.errors import unsupported
from kogtune.server.events import Chat, ParsedRequest
from kogtune.server.input_processor import InputProcessor

# Claude Code starts its system prompt with this line. It differs between requests, so no prefix would be cached.
_BILLING_HEADER = "x-anthropic-billing-header:"
_KEEP_ALL_THOUGHTS = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}  # Claude Code sends this


@dataclass(frozen=True, kw_only=True)
class MessagesRequest(ParsedRequest):
    eager_streaming: Mapping[str, bool | None]  # each tool's `eager_input_streaming`
    omits_thoughts: bool  # a thinking block has them only in its signature


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: int | None = Field(default=None, ge=0)
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    content: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None
    task_budget: None = None  # it would change the answer


class CountTokensBody(Body):
    """The fields that make up the prompt."""

    ignored = frozenset(
        {
            *("billing_policy", "cache_control", "diagnostics", "fallback_credit_token", "fallbacks"),
            *("inference_geo", "metadata", "server_timeout_minutes", "service_tier", "speed"),
        }
    )
    unimplemented: ClassVar = {
        "cache_salt": ("",),
        "context_management": ({}, {"edits": []}, _KEEP_ALL_THOUGHTS),
        "mcp_servers": ([],),
        **dict.fromkeys(("chat_template_kwargs", "compaction", "container", "resumption", "thread"), ()),
    }

    model: str | None = None
    system: TextBlocks = Field([])
    messages: list[InputMessage] = Field(min_length=1, max_length=MAX_ITEMS)
    tools: list[AnyTool] = Field([], max_length=MAX_ITEMS)
    tool_choice: Choice = Choice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the beta's name for `output_config.format`

    @field_validator("tool_choice")
    @classmethod
    def _fits_the_tools(cls, choice: Choice, field: ValidationInfo) -> Choice:
        if "tools" in field.data:  # otherwise they have an error of their own
            choice.among(field.data["tools"])
        return choice

    def chat(self) -> Chat:
        texts = (it.text.partition("\n")[2] if it.text.startswith(_BILLING_HEADER) else it.text for it in self.system)
        system = [history.text_message("system", text) for text in texts if text]
        messages = history.merged([*system, *(each for it in self.messages for each in it.messages())], "messages")
        is_prefill = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        if is_prefill and not messages[-1]["content"] and len(messages) > 1:  # there is nothing to continue
            messages, is_prefill = messages[:-1], False
        tools, choice = self.tool_choice.among(self.tools)
        return Chat(messages, tools, choice, self._template_variables(), continue_final_message=is_prefill)

    def _template_variables(self) -> dict[str, Any]:
        variables = {
            "enable_thinking": self.thinking.type != "disabled",
            "thinking_budget": self.thinking.budget_tokens,
            "reasoning_effort": self.output_config.effort,
        }
        return {name: value for name, value in variables.items() if value is not None}


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=1)
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop_sequences: Stops = Field([])
    stream: bool = False
    prompt_cache_key: str | None = None

    @classmethod
    def parse(cls, content: bytes) -> MessagesRequest:
        body = cls.load(content)
        chat, typed = body.chat(), body.output_config.format or body.output_format
        field = "output_config.format" if body.output_config.format else "output_format"
        if typed and chat.continue_final_message:
            raise unsupported(field, "a typed reply can't continue a final assistant message")
        return MessagesRequest(
            model=body.model,
            prompts=[chat],
            params=body.sampling_params(),
            max_tokens=body.max_tokens,
            make_constraint=partial(Constraint.json_schema, typed.content) if typed else None,
            constraint_field=field,
            separate_reasoning=True,
            stop=body.stop_sequences,
            cache_key=body.prompt_cache_key,
            stream=body.stream,
            eager_streaming={tool.name: tool.eager_input_streaming for tool in body.tools},
            omits_thoughts=body.thinking.display == "omitted",
        )


def count_tokens(inputs: InputProcessor, content: bytes) -> dict[str, int]:
    body = CountTokensBody.load(content)
    return {"input_tokens": len(inputs.encode(ParsedRequest(model=body.model, prompts=[body.chat()])))}
