"""Parses OpenAI's request bodies. Each parameter is implemented, known not to change the answer, or refused."""

from abc import abstractmethod
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from kogtune.engine.errors import KogtuneError
from kogtune.engine.sampling.params import SamplingParams
from kogtune.server.errors import ApiError
from kogtune.server.events import Chat, ParsedRequest
from kogtune.server.nesting import load_json
from kogtune.server.openai.neutral import is_neutral

MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
_MAX_ITEMS = 1 << 15  # messages or tools; each is validated, so this bounds the time that a refusal takes
_MOST_FAULTS_NAMED = 50
_UNIMPLEMENTED = "this isn't implemented, and could change the answer; leave it out"


def _joined_parts(content: object) -> object:
    """Join a list of text parts into one string."""
    if not isinstance(content, list):
        return content
    texts = [it.get(it["type"]) for it in content if isinstance(it, dict) and it.get("type") in ("text", "refusal")]
    if len(texts) < len(content) or not all(isinstance(text, str) for text in texts):
        raise ValueError('only parts like {"type": "text", "text": "..."} are supported')
    return "\n".join(map(str, texts))


def _parsed_arguments(arguments: object) -> object:
    """Parse a past call's arguments into an object, as templates expect. Any other text stays text."""
    if isinstance(arguments, str) and arguments:
        with suppress(ValueError):
            if isinstance(parsed := load_json(arguments) or {}, dict):
                return parsed
    return arguments or {}


def _checked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Validate a tool, and return it unchanged, since the chat template prints it."""
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a tool must be like {"type": "function", "function": {"name": "..."}}')
    return tool


def _one_prompt(prompt: object) -> object:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if not isinstance(prompt, str) and not (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
        raise ValueError("it must be one text or one list of token ids; send a request for each prompt")
    return prompt


class _Part(BaseModel):
    """Ignores unknown fields, since clients send messages back with fields of their own."""

    model_config = ConfigDict(strict=True, extra="ignore")


class CalledFunction(_Part):
    name: str
    arguments: Annotated[dict[str, Any] | str, BeforeValidator(_parsed_arguments)] = {}


class PastCall(_Part):
    id: str | None = None
    type: Annotated[Literal["function"], BeforeValidator(lambda kind: kind or "function")] = "function"
    function: CalledFunction


class Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_joined_parts)] = None
    name: str | None = None
    reasoning_content: str | None = None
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
        role = "system" if self.role == "developer" else self.role
        return filled | {"role": role, "content": self.content or self.refusal or ""}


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
    ] = Field([], max_length=MAX_STOPS)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    ignore_eos: bool = False
    prompt_cache_key: str | None = None

    @field_validator("temperature", "top_k", "top_p", "min_p")
    @classmethod
    def _is_in_range(cls, value: Any, field: ValidationInfo) -> Any:
        try:
            SamplingParams(**{str(field.field_name): value})
        except KogtuneError as error:
            raise ValueError(str(error)) from None
        return value

    @classmethod
    def parse(cls, content: bytes) -> ParsedRequest:
        body = cls._validated(content)
        return ParsedRequest(
            model=body.model,
            prompt=body._prompt(),
            params=SamplingParams(body.temperature, body.seed, body.top_k, body.top_p, body.min_p),
            max_tokens=body._max_tokens(),
            ignore_eos=body.ignore_eos,
            stop=body.stop,
            cache_key=body.prompt_cache_key,
            stream=body.stream,
            final_usage=bool(body.stream_options.include_usage),
            running_usage=bool(body.stream_options.continuous_usage_stats),
        )

    @abstractmethod
    def _prompt(self) -> Chat | str | list[int]: ...

    def _max_tokens(self) -> int | None:
        return self.max_tokens

    @classmethod
    def _validated(cls, content: bytes) -> Self:
        """Raise one error that names every bad field, so that a client's author needn't find them one at a time."""
        try:
            fields = load_json(content)
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "the body must be a JSON object")
        given = {name: _whole(value) for name, value in fields.items() if value is not None}
        unknown = given.keys() - cls.model_fields.keys()
        refused = [name for name in given if name in unknown and not is_neutral(name, given[name], cls.is_chat)]
        faults = [(name[:100], _UNIMPLEMENTED) for name in refused]
        try:
            body = cls.model_validate(given)
        except ValidationError as error:
            for fault in error.errors(include_input=False, include_url=False, include_context=False):
                param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])
                faults.append((param[1:100], fault["msg"].removeprefix("Value error, ")))
        if faults:
            raise ApiError(400, _listed(faults), faults[0][0], "unsupported_parameter" if refused else None)
        return body


def _whole(value: object) -> object:
    """Turn 3.0 into 3, since JSON doesn't tell them apart."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(faults: list[tuple[str, str]]) -> str:
    """Return one line for each cause, with all the fields that have it."""
    alike: dict[str, list[str]] = {}
    for param, cause in faults[:_MOST_FAULTS_NAMED]:
        alike.setdefault(cause, []).append(param)
    more = [f"and {len(faults) - _MOST_FAULTS_NAMED:,} more"] * (len(faults) > _MOST_FAULTS_NAMED)
    return "\n".join([f"{', '.join(params)}: {cause}" for cause, params in alike.items()] + more)


class ChatBody(Body):
    is_chat = True

    messages: list[Message] = Field(min_length=1, max_length=_MAX_ITEMS)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[Annotated[dict[str, Any], AfterValidator(_checked_tool)]] = Field([], max_length=_MAX_ITEMS)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateVariables = TemplateVariables()
    reasoning_effort: Literal["none"] | None = None

    def _prompt(self) -> Chat:
        thinking = {"enable_thinking": False} if self.reasoning_effort else {}
        return Chat(
            messages=[message.for_template() for message in self.messages],
            tools=self.tools if self.tool_choice == "auto" else [],
            parallel_tool_calls=self.parallel_tool_calls,
            template_variables=thinking | self.chat_template_kwargs.model_dump(exclude_none=True),
        )

    def _max_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class CompletionBody(Body):
    is_chat = False

    prompt: Annotated[Any, AfterValidator(_one_prompt)]
    max_tokens: int | None = Field(16, ge=1)

    def _prompt(self) -> Any:
        return self.prompt
