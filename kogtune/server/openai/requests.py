"""Parses the bodies of chat completions and completions."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from kogtune.kernels.sampling import MAX_LOGPROBS
from kogtune.server.body import Body, Fields, Stops
from kogtune.server.errors import ApiError
from kogtune.server.events import ParsedRequest
from kogtune.server.openai.conversation import Conversation
from kogtune.server.openai.formats import ResponseFormat, StructuredOutputs
from kogtune.server.openai.unimplemented import IGNORED, UNIMPLEMENTED_IN_CHAT, UNIMPLEMENTED_IN_COMPLETIONS

MAX_CHOICES = 128  # over all of a request's prompts


@dataclass(frozen=True, kw_only=True)
class OpenAIRequest(ParsedRequest):
    final_usage: bool  # a stream ends with its token counts
    running_usage: bool  # each chunk of a stream has the token counts so far
    include_reasoning: bool = True


def _prompts(prompt: object) -> list[Any]:
    """Return a list of prompts, given one or a list."""
    prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
    if len(prompts) > MAX_CHOICES:
        raise ValueError(f"there may be at most {MAX_CHOICES} prompts")
    if not all(isinstance(it, str) or (isinstance(it, list) and set(map(type, it)) <= {int}) for it in prompts):
        raise ValueError("it must be a text, a list of token ids, or a list of those")
    return prompts


def _by_token_id(bias: object) -> object:
    """Turn the keys of `logit_bias`, which JSON makes strings, into numbers."""
    if not isinstance(bias, dict):
        return bias
    if not all(key.isdecimal() for key in bias):
        raise ValueError("its keys must be token ids")
    return {int(key): value for key, value in bias.items()}


class StreamOptions(Fields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Generation(Body):
    """The fields that both routes have."""

    ignored = IGNORED

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[int, Any] | None, BeforeValidator(_by_token_id)] = None
    min_tokens: int | None = None
    stop_token_ids: list[int] | None = Field(None, fail_fast=True)
    stop: Stops = Field([])
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_cache_key: str | None = None
    cache_salt: str | None = None

    @field_validator("structured_outputs")
    @classmethod
    def _is_the_only_constraint(cls, outputs: StructuredOutputs, field: ValidationInfo) -> StructuredOutputs:
        if "response_format" in field.data and field.data["response_format"].type != "text":
            raise ValueError("give either this or response_format")
        return outputs

    @classmethod
    def parse(cls, content: bytes) -> OpenAIRequest:
        return cls.load(content)._parsed()

    @abstractmethod
    def _parsed(self) -> OpenAIRequest: ...

    def _request(self, **own: Any) -> OpenAIRequest:
        """Return the request, given the fields that only one of the routes has."""
        salted = f"{self.cache_salt} {self.prompt_cache_key or ''}" if self.cache_salt else self.prompt_cache_key
        return OpenAIRequest(
            model=self.model,
            n=self.n,
            make_constraint=(self.structured_outputs or self.response_format).constraint_maker(),
            constraint_field="structured_outputs" if self.structured_outputs else "response_format",
            ignore_eos=self.ignore_eos,
            stop=self.stop,
            cache_key=salted,
            stream=self.stream,
            final_usage=bool(self.stream_options.include_usage),
            running_usage=bool(self.stream_options.continuous_usage_stats),
            **own,
        )


class ChatBody(_Generation, Conversation):
    unimplemented: ClassVar = UNIMPLEMENTED_IN_CHAT

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    separate_reasoning: bool | None = None
    include_reasoning: bool = True

    @field_validator("top_logprobs")
    @classmethod
    def _has_logprobs(cls, count: int, field: ValidationInfo) -> int:
        if count and field.data.get("logprobs") is False:
            raise ValueError("it needs logprobs to be true")
        return count

    def _parsed(self) -> OpenAIRequest:
        return self._request(
            prompts=[self.chat()],
            params=self.sampling_params(logprobs=self.top_logprobs if self.logprobs else None),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            separate_reasoning=self.separate_reasoning if self.include_reasoning else True,
            include_reasoning=self.include_reasoning,
        )


class CompletionBody(_Generation):
    unimplemented: ClassVar = UNIMPLEMENTED_IN_COMPLETIONS

    prompt: Annotated[Any, AfterValidator(_prompts)]
    echo: bool = False
    max_tokens: int = Field(16, ge=0)
    logprobs: Annotated[int | None, BeforeValidator(lambda it: None if it is False else it)] = Field(
        None, ge=0, le=MAX_LOGPROBS
    )

    @field_validator("max_tokens")
    @classmethod
    def _asks_for_something(cls, count: int, field: ValidationInfo) -> int:
        if not count and field.data.get("echo") is False:
            raise ValueError("it must be at least 1, unless echo is true")
        return count

    def _parsed(self) -> OpenAIRequest:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ApiError(400, f"n: times the number of prompts, it may be at most {MAX_CHOICES}", "n")
        params = self.sampling_params(logprobs=self.logprobs, prompt_logprobs=self.logprobs if self.echo else None)
        return self._request(prompts=self.prompt, params=params, max_tokens=self.max_tokens, echo=self.echo)
