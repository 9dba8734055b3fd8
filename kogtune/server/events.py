"""The types between a protocol and the engine. Every protocol parses to one request type, and renders these events."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kogtune.engine.runtime.reply import Reply
from kogtune.engine.sampling.logprobs import TokenLogprobs
from kogtune.engine.sampling.params import SamplingParams
from kogtune.engine.structured.constraints import Constraint
from kogtune.engine.text.tokenizer import Tokenizer
from kogtune.server.errors import ApiError
from kogtune.server.parts import Part
from kogtune.server.tools.choice import ToolChoice


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]  # as chat templates take them, with past thoughts in `reasoning_content`
    tools: list[dict[str, Any]] = field(default_factory=list)  # those that the model may call, in OpenAI's chat format
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False


Prompt = Chat | str | list[int]


@dataclass(frozen=True, kw_only=True)
class ParsedRequest:
    """A request in any protocol. A protocol may subclass it, to pass more of the body to its renderer."""

    model: str | None
    prompts: Sequence[Prompt]
    params: SamplingParams = field(default_factory=SamplingParams)
    max_tokens: int | None = None  # 0 only with `echo`
    n: int = 1  # choices for each prompt
    # The answer's constraint, as in `partial(Constraint.json_schema, schema)`. Making one can be slow, or fail.
    make_constraint: Callable[[], Constraint] | None = None
    constraint_field: str = "response_format"  # what an error calls the constraint
    chat_field: str = "messages"  # and what it calls a chat
    separate_reasoning: bool | None = None  # whether thoughts become `Thought` parts; None leaves it to the server
    echo: bool = False  # each choice starts with its prompt
    ignore_eos: bool = False
    stop: Sequence[str] = ()
    cache_key: str | None = None
    stream: bool = False

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n


@dataclass(frozen=True)
class Accepted:
    """The request is valid, and waits in the scheduler's queue."""

    request: ParsedRequest
    model_name: str  # the one that the request asked for
    prompt_tokens: int  # in all its prompts
    tokenizer: Tokenizer  # to spell the tokens of logprobs


@dataclass(frozen=True, slots=True)
class Delta:
    """One more part of a choice."""

    part: Part
    reply_tokens: int  # in this choice so far; 0 for an echoed prompt
    index: int = 0  # the choice's; a prompt's `n` choices are adjacent
    logprobs: Sequence[TokenLogprobs] = ()  # of the tokens since the choice's last delta, if the request asked


@dataclass(frozen=True)
class RequestOutput:
    """A choice has finished."""

    finish_reason: str  # "stop", "length", "tool_calls" or "cancelled"
    reply: Reply
    setup: dict[str, Any]  # the backend and config that ran it
    index: int = 0
    stop_string: str | None = None  # the one that ended it
    reasoning_tokens: int = 0  # how many of the reply's tokens were thoughts
    logprobs: Sequence[TokenLogprobs] = ()  # of the tokens after the choice's last delta, such as an end token


# A request's events are Accepted and then, for each choice, any number of Deltas and a RequestOutput. The choices'
# events are interleaved. An ApiError may end them at any point.
Event = Accepted | Delta | RequestOutput | ApiError


class Renderer(ABC):
    """Writes one request's events in a protocol's format."""

    @abstractmethod
    def whole(self, deltas: Sequence[Delta], outputs: Sequence[RequestOutput]) -> str:
        """Return the JSON text of a reply that isn't streamed. `outputs` has one for each choice, in order."""

    @abstractmethod
    def stream(self, event: Event) -> str:
        """Return the server-sent events for one event."""


class Protocol(NamedTuple):
    parse: Callable[[bytes], ParsedRequest]  # runs on a worker thread, and raises ApiError
    renderer: Callable[[Accepted], Renderer]
    error_body: Callable[[ApiError], dict[str, Any]] = ApiError.to_json  # for every error on its route and below it
