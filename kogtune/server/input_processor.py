"""Turns a parsed request into the scheduler's requests, one for each choice. It runs on worker threads."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from kogtune.engine.errors import ConstraintError, ContextError, KogtuneError
from kogtune.engine.loader.target import Target
from kogtune.engine.runtime.request import TOO_LONG, Request, make_request
from kogtune.engine.structured.constraints import Constraint
from kogtune.server.errors import ApiError, unsupported
from kogtune.server.events import Chat, ParsedRequest, Prompt
from kogtune.server.output import OutputParser
from kogtune.server.tools.grammar import tool_constraint
from kogtune.server.tools.registry import format_for

_SEED_STRIDE = 0xD1B54A32D192ED03  # with a stride of 1, one seed's second choice would be the next seed's first
_LEAST_ENCODE_LIMIT, _ENCODE_CHARACTERS_PER_TOKEN = 1 << 18, 8
_NO_TOOL_FORMAT = "this model's chat template has no format for them that kogtune reads; give one with --chat-template"


@dataclass(frozen=True)
class Choice:
    index: int
    request: Request
    parser: OutputParser
    echo: str | None  # the prompt's text, if the reply starts with it


class InputProcessor:
    def __init__(self, target: Target, names: Sequence[str], separate_reasoning: bool) -> None:
        self.target, self.names = target, list(dict.fromkeys(names)) or [target.source.name]
        self._separate_reasoning = separate_reasoning
        self._tool_format = format_for(target.tokenizer.tool_template)

    def model_name(self, asked: str | None) -> str:
        """Return the name that a request asked for or else the first, and raise if it isn't served."""
        if asked and asked not in self.names:
            served = ", ".join(map(repr, self.names))
            raise ApiError(404, f"this server has {served}, not {asked[:100]!r}", "model", "model_not_found")
        return asked or self.names[0]

    def choices(self, parsed: ParsedRequest) -> list[Choice]:
        """Tokenize the prompts, and compile the constraint if there is one."""
        self.model_name(parsed.model)
        choices: list[Choice] = []
        for number, prompt in enumerate(parsed.prompts):
            with _refusing(parsed, number):
                request, echo = self._request(parsed, prompt), self._echo(prompt) if parsed.echo else None
                for nth in range(parsed.n):
                    choices.append(
                        Choice(len(choices), _reseeded(request, nth), self._parser(parsed, prompt, request), echo)
                    )
        return choices

    def encode(self, parsed: ParsedRequest) -> list[int]:
        """Return the tokens of a request's first prompt. They needn't fit the context, so that a client can trim it."""
        self.model_name(parsed.model)
        with _refusing(parsed, 0):
            if isinstance(prompt := parsed.prompts[0], Chat):
                messages, variables = self._template_inputs(prompt)
                self._check_encodable(json.dumps([messages, variables], ensure_ascii=False))
                return self.target.tokenizer.encode_chat(messages, prompt.continue_final_message, **variables)
            assert isinstance(prompt, str)
            self._check_encodable(prompt)
            return self.target.tokenizer.encode(prompt)

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of a whole prompt, including its special tokens."""
        pieces = (self.target.tokenizer.token_bytes(token, at == 0) for at, token in enumerate(tokens))
        return b"".join(filter(None, pieces)).decode(errors="replace")

    def _request(self, parsed: ParsedRequest, prompt: Prompt) -> Request:
        chat = prompt if isinstance(prompt, Chat) else None
        content, variables = self._template_inputs(prompt) if isinstance(prompt, Chat) else (prompt, {})
        return make_request(
            self.target,
            content,
            1 if parsed.max_tokens == 0 else parsed.max_tokens,  # a prompt's logprobs arrive with the first token
            parsed.params,
            parsed.ignore_eos,
            variables,
            parsed.cache_key,
            constraint=self._constraint(parsed, chat),
            continue_final_message=bool(chat and chat.continue_final_message),
        )

    def _template_inputs(self, chat: Chat) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        if self._tool_format:
            tools = {"tools": list(map(self._tool_format.declared, chat.tools))} if chat.tools else {}
            return self._tool_format.arranged(chat.messages), {**chat.template_variables, **tools}
        if chat.tools or any(message.get("tool_calls") or message["role"] == "tool" for message in chat.messages):
            raise unsupported("tools", _NO_TOOL_FORMAT)
        return chat.messages, {**chat.template_variables}

    def _constraint(self, parsed: ParsedRequest, chat: Chat | None) -> Constraint | None:
        answer = parsed.make_constraint() if parsed.make_constraint else None
        if not (chat and chat.tools and self._tool_format):
            return answer
        return tool_constraint(self._tool_format, self.target.source.grammars, chat.tools, chat.tool_choice, answer)

    def _parser(self, parsed: ParsedRequest, chat: Prompt, request: Request) -> OutputParser:
        if not isinstance(chat, Chat):
            return OutputParser(parsed.stop)
        thoughts = request.thoughts
        if (splits := parsed.separate_reasoning) is None:
            is_typed = parsed.make_constraint is not None  # clients parse all the text of a typed reply
            splits = self._separate_reasoning or is_typed or bool(thoughts and thoughts.splits_by_default)
        calls = self._tool_format.parser(chat.tools, chat.tool_choice) if chat.tools and self._tool_format else None
        return OutputParser(parsed.stop, calls, thoughts, splits)

    def _echo(self, prompt: Prompt) -> str:
        assert not isinstance(prompt, Chat)
        return prompt if isinstance(prompt, str) else self.decode(prompt)

    def _check_encodable(self, text: str) -> None:
        """Bound the time and memory that tokenizing takes."""
        limit = max(_LEAST_ENCODE_LIMIT, _ENCODE_CHARACTERS_PER_TOKEN * self.target.placement.max_context)
        if len(text) > limit:
            raise ContextError(f"{TOO_LONG}: it has {len(text):,} characters, and at most {limit:,} are tokenized")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise KogtuneError("the prompt is not valid Unicode") from None


def may_need_grammar(parsed: ParsedRequest) -> bool:
    return parsed.make_constraint is not None or _constrains_calls(parsed)


def constraint_refusal(parsed: ParsedRequest, error: ConstraintError) -> ApiError:
    """Return the 400 for a constraint that failed, naming the fields that it came from."""
    fields = [parsed.constraint_field] if parsed.make_constraint else []
    if _constrains_calls(parsed) or not fields:
        fields.append("tools")
    return ApiError(400, f"{' or '.join(fields)}: {error}", fields[0], "invalid_constraint")


def _constrains_calls(parsed: ParsedRequest) -> bool:
    chats = (prompt for prompt in parsed.prompts if isinstance(prompt, Chat))
    return any(it.tool_choice.is_forced or any(tool["function"].get("strict") for tool in it.tools) for it in chats)


def _reseeded(request: Request, nth: int) -> Request:
    """Return the request for a prompt's nth choice. The first keeps the seed, and so is the reply that n=1 gives."""
    seed = (request.sampler.seed + nth * _SEED_STRIDE) % 2**64
    return replace(request, sampler=replace(request.sampler, seed=seed))


@contextmanager
def _refusing(parsed: ParsedRequest, number: int) -> Iterator[None]:
    """Turn the engine's refusal of one of a request's prompts into a 400."""
    field = parsed.chat_field if isinstance(parsed.prompts[number], Chat) else "prompt"
    place = f"prompt[{number}]: " if len(parsed.prompts) > 1 else ""
    try:
        yield
    except ConstraintError as error:
        raise constraint_refusal(parsed, error) from None
    except ContextError as error:
        raise ApiError(400, f"{place}{error}", field, "context_length_exceeded") from None
    except KogtuneError as error:
        raise ApiError(400, f"{place}{error}") from None
