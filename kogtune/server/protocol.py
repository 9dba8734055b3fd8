"""The requests' bodies. A parameter is implemented, known not to change the answer, or refused."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from kogtune.server.errors import ApiError, unsupported

MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256

_HARMLESS = {
    *("metadata", "prediction", "prompt_cache_options", "prompt_cache_retention"),
    *("safety_identifier", "service_tier", "store", "user"),
}
# Not implemented, but clients send them with the value that asks for nothing.
_NEUTRAL: dict[str, object] = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "functions": [],
    "logit_bias": {},
    "logprobs": False,
    "modalities": ["text"],
    "n": 1,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "suffix": "",
    "top_logprobs": 0,
}


def _joined_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    if not all(isinstance(it, dict) and it.get("type") == "text" and isinstance(it.get("text"), str) for it in content):
        raise ValueError('only parts like {"type": "text", "text": "..."} are supported')
    return "\n".join(part["text"] for part in content)


def _as_object(arguments: object) -> object:
    """Templates take a call's arguments parsed."""
    try:
        return (json.loads(arguments) if arguments and isinstance(arguments, str) else arguments) or {}
    except (ValueError, RecursionError):
        raise ValueError("it must be a JSON object, as text") from None


def _checked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """It stays as it came, since the template prints it."""
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a tool must be like {"type": "function", "function": {"name": "..."}}')
    if function.get("strict"):
        raise ValueError("strict schemas aren't implemented; set strict to false")
    return tool


def _one_prompt(prompt: object) -> object:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if not isinstance(prompt, str) and not (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
        raise ValueError("it must be one text or one list of token ids; send a request for each prompt")
    return prompt


class _Part(BaseModel):
    """Clients hand back messages with fields of their own, which no template reads."""

    model_config = ConfigDict(strict=True, extra="ignore")


class CalledFunction(_Part):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_as_object)]


class PastCall(_Part):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_joined_parts)] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] | None = Field(None, fail_fast=True)
    tool_call_id: str | None = None
    # These would change the answer.
    audio: None = None
    function_call: None = None
    images: None = None
    prefix: Literal[False] | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("content is required")
        return self

    def for_template(self) -> dict[str, Any]:
        """Templates ask whether a key is there, so an empty one mustn't be."""
        filled = {key: value for key, value in self.model_dump().items() if value}
        return filled | {"role": "system" if self.role == "developer" else self.role, "content": self.content or ""}


class StreamOptions(_Part):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class TemplateVariables(_Part):
    model_config = ConfigDict(extra="forbid")

    enable_thinking: bool | None = None


class Body(_Part):
    is_chat: ClassVar[bool]

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]],
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = Field([], max_length=MAX_STOPS, fail_fast=True)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    ignore_eos: bool = False
    prompt_cache_key: str | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            fields = json.loads(content)  # which allows a BOM, and UTF-16
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "the body must be a JSON object")
        given = {name: value for name, value in fields.items() if value is not None and name not in _HARMLESS}
        for name, value in given.items():
            if name not in cls.model_fields and not _is_neutral(name, value):
                raise unsupported(name[:100], "this isn't implemented, and could change the answer; leave it out")
        try:
            return cls.model_validate({name: _whole(value) for name, value in given.items() if name not in _NEUTRAL})
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])[1:100]
            raise ApiError(400, f"{param}: {first['msg'].removeprefix('Value error, ')}", param) from None


def _whole(value: object) -> object:
    """To JSON, 3.0 is an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_neutral(name: str, value: object) -> bool:
    """A `logprobs` of 0 asks for the chosen token's, so 0 isn't false here."""
    return name in _NEUTRAL and value == _NEUTRAL[name] and isinstance(value, bool) == isinstance(_NEUTRAL[name], bool)


class ChatBody(Body):
    is_chat = True

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[Annotated[dict[str, Any], AfterValidator(_checked_tool)]] = Field([], fail_fast=True)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateVariables = TemplateVariables()


class CompletionBody(Body):
    is_chat = False

    prompt: Annotated[Any, AfterValidator(_one_prompt)]
    max_tokens: int | None = Field(16, ge=1)
