"""Parses the body of `/v1/responses`."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from kogtune.engine.structured.constraints import Constraint
from kogtune.kernels.sampling import MAX_LOGPROBS
from kogtune.server.blocks import history
from kogtune.server.blocks.json_text import JsonText
from kogtune.server.body import MAX_ITEMS, Body, Fields, Stops
from kogtune.server.errors import ApiError
from kogtune.server.events import Chat, ParsedRequest
from kogtune.server.openai.tool_choice import read_tool_choice
from kogtune.server.responses.items import Item, messages_of
from kogtune.server.responses.store import ResponseStore
from kogtune.server.responses.tools import AnyTool, chat_tool_choice
from kogtune.server.template_inputs import effort_variables

_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "store"),
    *("temperature", "tool_choice", "top_logprobs", "top_p"),
}


@dataclass(frozen=True, kw_only=True)
class ResponsesRequest(ParsedRequest):
    echoed: Mapping[str, JsonText]  # the request's fields that its response repeats
    previous_id: str | None
    input_to_store: str | None  # the JSON of this turn's messages, or None if the response isn't to be stored
    packs_thoughts: bool  # a reasoning item also has `encrypted_content`


class TextFormat(Fields):
    """A schema is enforced whatever `strict` says."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    content: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.content is None:
            raise ValueError('the type json_schema needs a "schema"')
        return self

    def constraint_maker(self) -> Callable[[], Constraint] | None:
        if self.type == "json_schema":
            return partial(Constraint.json_schema, self.content)
        return Constraint.json_object if self.type == "json_object" else None


class TextConfig(Fields):
    format: Annotated[TextFormat, BeforeValidator(lambda given: given or {})] = TextFormat()
    verbosity: Literal["medium"] | None = None  # the others would change the answer


class Reasoning(Fields):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    # These would change the answer, so only their defaults are accepted.
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesBody(Body):
    ignored = frozenset(
        {
            *("access_programs", "background_options", "image", "prompt_cache_options", "prompt_cache_retention"),
            *("request_id", "safety_identifier", "service_tier", "storage_routing", "stream_options", "user"),
            "max_tool_calls",  # it limits only hosted tools
        }
    )
    unimplemented: ClassVar = {
        "background": (False,),
        "cache_salt": ("",),
        "context_management": ([],),
        "truncation": ("disabled",),
        **dict.fromkeys(("conversation", "moderation", "prompt"), ()),
        # These are from chat completions.
        "n": (1,),
        **dict.fromkeys(("chat_template_kwargs", "logit_bias", "max_completion_tokens", "max_tokens", "messages"), ()),
        **dict.fromkeys(("reasoning_effort", "response_format", "structured_outputs"), ()),
    }

    model: str | None = None
    instructions: str | None = None
    input: Annotated[list[Item], Field(max_length=MAX_ITEMS), BeforeValidator(_as_items)] = Field([])
    previous_response_id: str | None = None
    tools: list[AnyTool] = Field([], max_length=MAX_ITEMS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field([], fail_fast=True)
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    stop: Stops = Field([])
    stream: bool = False
    store: bool = True
    metadata: dict[str, Any] = Field({})
    prompt_cache_key: str | None = None

    @field_validator("tool_choice")
    @classmethod
    def _fits_the_tools(cls, choice: Any, field: ValidationInfo) -> Any:
        if "tools" in field.data:  # otherwise they have an error of their own
            read_tool_choice(chat_tool_choice(choice), [tool.for_template() for tool in field.data["tools"]])
        return choice

    @classmethod
    def parse(cls, store: ResponseStore, content: bytes) -> ResponsesRequest:
        body = cls.load(content)
        earlier = store.history(body.previous_response_id) if body.previous_response_id else []
        given = list(messages_of(body.input, store))
        has_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
        return ResponsesRequest(
            model=body.model,
            prompts=[body._chat([*earlier, *given])],
            params=body.sampling_params(logprobs=body.top_logprobs if has_logprobs else None),
            max_tokens=body.max_output_tokens,
            make_constraint=body.text.format.constraint_maker(),
            constraint_field="text.format",
            chat_field="input",
            separate_reasoning=True,
            stop=body.stop,
            cache_key=body.prompt_cache_key,
            stream=body.stream,
            echoed=body._echoed(),
            previous_id=body.previous_response_id,
            input_to_store=json.dumps(given) if body.store else None,
            packs_thoughts="reasoning.encrypted_content" in body.include,
        )

    def _chat(self, messages: list[history.Message]) -> Chat:
        system = [history.text_message("system", self.instructions)] if self.instructions else []
        if not system and not messages:
            raise ApiError(400, "input: give a text, or at least one item", "input")
        offered = [tool.for_template() for tool in self.tools]
        tools, choice = read_tool_choice(chat_tool_choice(self.tool_choice), offered, self.parallel_tool_calls)
        return Chat(history.merged(system + messages, "input"), tools, choice, effort_variables(self.reasoning.effort))

    def _echoed(self) -> dict[str, JsonText]:
        fields = {name: getattr(self, name) for name in sorted(_ECHOED)} | {
            "tools": [dict(tool) for tool in self.tools],
            "text": {"format": self.text.format.model_dump(by_alias=True, exclude_none=True)},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
        }
        return {name: JsonText(json.dumps(value)) for name, value in fields.items()}
