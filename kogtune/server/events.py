"""The types between a protocol and the engine. Every protocol parses to one request type, and renders these events."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kogtune.engine.runtime.reply import Reply
from kogtune.engine.sampling.params import SamplingParams
from kogtune.server.errors import ApiError
from kogtune.server.parts import Call
from kogtune.server.tools.format import Message


@dataclass(frozen=True)
class Chat:
    messages: list[Message]  # as chat templates take them
    tools: list[dict[str, Any]]  # those that the model may call
    parallel_tool_calls: bool
    template_variables: Mapping[str, Any]


@dataclass(frozen=True)
class ParsedRequest:
    model: str | None
    prompt: Chat | str | list[int]
    params: SamplingParams
    max_tokens: int | None
    ignore_eos: bool
    stop: Sequence[str]
    cache_key: str | None
    stream: bool
    final_usage: bool  # a stream ends with its token counts
    running_usage: bool  # each chunk of a stream has the token counts so far


@dataclass(frozen=True)
class Accepted:
    """The request is valid, and waits in the scheduler's queue."""

    request: ParsedRequest
    model_name: str
    prompt_tokens: int


@dataclass(frozen=True, slots=True)
class Delta:
    """More of the reply: some text, or one whole tool call."""

    content: str | Call
    reply_tokens: int  # so far
    call_id: str | None = None


@dataclass(frozen=True)
class RequestOutput:
    """The request has finished."""

    finish_reason: str  # "stop", "length", "tool_calls" or "cancelled"
    reply: Reply
    setup: dict[str, Any]  # the backend and config that ran it


# A request's events are Accepted, any number of Deltas, and a RequestOutput. An ApiError may end them at any point.
Event = Accepted | Delta | RequestOutput | ApiError


class Renderer(ABC):
    """Writes one request's events in a protocol's format."""

    @abstractmethod
    def whole(self, deltas: Sequence[Delta], output: RequestOutput) -> dict[str, Any]:
        """Return the JSON body of a reply that isn't streamed."""

    @abstractmethod
    def stream(self, event: Event) -> str:
        """Return the server-sent events for one event."""


class Protocol(NamedTuple):
    parse: Callable[[bytes], ParsedRequest]  # raises ApiError
    renderer: Callable[[Accepted], Renderer]
