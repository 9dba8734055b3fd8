"""The engine as the server uses it: a body becomes an order, and an order becomes text and tool calls."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from kogtune.db.store import Store
from kogtune.engine.errors import ContextError, KogtuneError
from kogtune.engine.loader.target import Target
from kogtune.engine.runtime.decoder import Decoder
from kogtune.engine.runtime.reply import Reply, Stream
from kogtune.engine.runtime.request import Request, make_request
from kogtune.engine.sampling.params import SamplingParams
from kogtune.engine.text.fragments import Fragment
from kogtune.engine.text.tokenizer import Tokenizer
from kogtune.server.calls import ToolCall, ToolParser
from kogtune.server.errors import ApiError, unsupported
from kogtune.server.output import OutputParser
from kogtune.server.protocol import Body, ChatBody, CompletionBody
from kogtune.server.tools import parser_for


@dataclass(frozen=True)
class ParsedRequest:
    body: Body
    request: Request
    tools: ToolParser


@dataclass(frozen=True, slots=True)
class Delta:
    content: str | ToolCall
    tokens: int  # of the reply so far


@dataclass(frozen=True)
class RequestOutput:
    reason: str  # OpenAI's finish reason, or "cancelled"
    reply: Reply
    setup: dict[str, Any]  # that made it


class ServedModel(Decoder):
    def __init__(self, target: Target, store: Store, name: str | None = None) -> None:
        super().__init__(target, store)
        self.name = name or target.source.name
        self._parser_type = parser_for(target.tokenizer.tool_template)
        self._cache_key: str | None = None
        with self._turn:
            self._backend.warm_up()
        self.check()

    @property
    def setup(self) -> dict[str, Any]:
        return {
            "backend": self.backend,
            "config_source": self._working.source,
            "config": asdict(self._backend.config),
            "random_weights": self._target.source.random_weights,
        }

    def check(self) -> None:
        """Raise unless the device can make a token."""
        self.generate([0], 1)

    def prepare(self, kind: type[Body], content: bytes) -> ParsedRequest:
        """Parses and tokenizes, and needs no turn."""
        body = kind.parse(content)
        self.require_name(body.model or self.name)
        try:
            params = SamplingParams(body.temperature, body.seed, body.top_k, body.top_p, body.min_p)
            if isinstance(body, ChatBody):
                return self._prepare_chat(body, params)
            assert isinstance(body, CompletionBody)
            request = make_request(self._target, body.prompt, body.max_tokens, params, body.ignore_eos)
            return ParsedRequest(body, request, ToolParser())
        except ContextError as error:
            raise ApiError(
                400, str(error), "messages" if kind.is_chat else "prompt", "context_length_exceeded"
            ) from None
        except KogtuneError as error:
            raise ApiError(400, str(error)) from None

    def require_name(self, name: str) -> None:
        if name != self.name:
            raise ApiError(404, f"this server has {self.name!r}, not {name[:100]!r}", "model", "model_not_found")

    def answer(self, parsed: ParsedRequest, send: Callable[[Delta], None]) -> RequestOutput:
        """The kernel has ended when this has."""
        if parsed.body.prompt_cache_key != self._cache_key:
            self._prefix_cache.forget()
            self._cache_key = parsed.body.prompt_cache_key
        output, has_called = OutputParser(parsed.body.stop, parsed.tools), False
        takes_one_call = isinstance(parsed.body, ChatBody) and not parsed.body.parallel_tool_calls
        with self._start(parsed.request) as stream:
            setup = self.setup
            for delta in _deltas(stream, parsed.request, output, self._target.tokenizer):
                send(delta)
                has_called |= isinstance(delta.content, ToolCall)
                if has_called and takes_one_call:
                    break
        reply = stream.reply()
        has_stopped = output.has_stopped or reply.finish_reason == "stop" or (has_called and takes_one_call)
        return RequestOutput(
            ("tool_calls" if has_called else "stop") if has_stopped else reply.finish_reason, reply, setup
        )

    def _prepare_chat(self, body: ChatBody, params: SamplingParams) -> ParsedRequest:
        tools = body.tools if body.tool_choice == "auto" else []
        has_history = any(message.tool_calls or message.role == "tool" for message in body.messages)
        if (tools or has_history) and not self._parser_type:
            raise unsupported("tools", "this model's chat template has no format for them that kogtune reads")
        variables = body.template_variables() | ({"tools": tools} if tools else {})
        parser = (self._parser_type or ToolParser)({tool["function"]["name"] for tool in tools})
        messages = parser.arranged([message.for_template() for message in body.messages])
        max_tokens = body.max_completion_tokens or body.max_tokens
        request = make_request(self._target, messages, max_tokens, params, body.ignore_eos, variables)
        parser.follow(self._target.tokenizer.spell(request.prompt[-8:]))
        return ParsedRequest(body, request, parser if tools else ToolParser())


def _deltas(stream: Stream, request: Request, output: OutputParser, tokenizer: Tokenizer) -> Iterator[Delta]:
    tokens, hidden = 0, tokenizer.special_tokens | request.sampler.end_tokens
    for tokens, (token, text) in enumerate(stream._with_tokens(), 1):
        fragments = [Fragment(text), Fragment(tokenizer.spell([token]) if token in hidden else "", is_special=True)]
        yield from (Delta(content, tokens) for content in output.push(fragments))
        if output.has_stopped or request.abandoned.is_set():
            break
    yield from (Delta(content, tokens) for content in output.finish())
