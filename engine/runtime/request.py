"""The scheduler's request type. `make_request` tokenizes a prompt and validates it."""

import json
import logging
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from numbers import Integral
from typing import Any

from kogtune.engine.errors import ConstraintError, KogtuneError
from kogtune.engine.loader.target import Target
from kogtune.engine.sampling.constraint import Grammar
from kogtune.engine.sampling.params import SamplingParams
from kogtune.engine.sampling.sampler import Sampler
from kogtune.engine.structured.constraints import Constraint
from kogtune.engine.text.forks import find_forks
from kogtune.engine.text.harmony import Channels
from kogtune.engine.text.thoughts import Thoughts, find_thoughts
from kogtune.engine.text.tokenizer import Messages

log = logging.getLogger("kogtune")

Prompt = str | Messages | Sequence[int]

TOO_LONG = "the prompt is too long"  # LangChain and LiteLLM recognise a context overflow by these words
_MAX_CHARACTERS_PER_TOKEN = 64  # text with more than this per position is refused without tokenizing it
_USUAL_BYTES_PER_TOKEN, _SLICE = 6, 1 << 16
_USUAL_REPLY = 512  # the reply's assumed length, for choosing a config when there is no `max_tokens`
_ONE_PROMPT = "for one prompt, pass [prompt] or call generate"


@dataclass(frozen=True, eq=False)
class Request:
    prompt: list[int]
    sampler: Sampler
    is_chat: bool  # the reply is a new message, and doesn't continue the prompt's text
    context: int  # the expected length of the prompt and reply together, which selects the config
    cache_key: str | None = None  # only requests with the same key share cached tokens
    grammar: Grammar | None = None
    thoughts: Thoughts | Channels | None = None  # how they are marked; known only for a chat or a constrained reply
    forks: tuple[int, ...] = ()  # the lengths of the prompt at which to keep a snapshot, if the model has a state

    @property
    def split_thoughts(self) -> Thoughts | Channels | None:
        """Return the thoughts if a `Reply` keeps them out of its text, and otherwise None."""
        return self.thoughts if self.thoughts and (self.grammar or self.thoughts.splits_by_default) else None


def make_request(
    target: Target,
    prompt: Prompt,
    max_tokens: int | None,
    params: SamplingParams,
    ignore_end: bool = False,
    variables: Mapping[str, Any] | None = None,
    cache_key: str | None = None,
    constraint: Constraint | None = None,
    continue_final_message: bool = False,
) -> Request:
    """Tokenize the prompt, compile the constraint, and cut `max_tokens` to the room in the context.

    `variables` go to the chat template.
    """
    _check_max_tokens(max_tokens)
    token_ids, is_chat = _encode(target, prompt, variables or {}, continue_final_message)
    if continue_final_message and not is_chat:
        raise KogtuneError("continue_final_message needs a list of messages; a plain prompt is always continued")
    target.require_context(
        len(token_ids) + 1, f"{TOO_LONG}: a prompt of {len(token_ids):,} tokens, with one more for the reply,"
    )
    room, vocab = target.placement.max_context - len(token_ids), target.placement.spec.dims.vocab
    params.check_fit(vocab, max_tokens)
    end_tokens = frozenset(token for token in target.source.end_tokens if 0 <= token < vocab and not ignore_end)
    thoughts = find_thoughts(target.tokenizer, token_ids, continue_final_message) if is_chat or constraint else None
    grammar = None
    if constraint:
        if ignore_end:
            raise ConstraintError("ignore_end (ignore_eos) can't go with a schema or grammar, whose reply must end")
        compiler = target.source.grammars
        whole = constraint.after(thoughts, compiler.tokenizer) if thoughts else constraint
        grammar, end_tokens = compiler.compile(whole, params.stop_token_ids or ()), compiler.end_tokens
    sampler = params.sampler(target.source.sampling_defaults, min(int(max_tokens or room), room), end_tokens)
    context = len(token_ids) + min(int(max_tokens or _USUAL_REPLY), room)
    has_state, is_new_message = target.placement.state_slots > 0, is_chat and not continue_final_message
    forks = find_forks(target.tokenizer, token_ids, target.source.end_tokens) if has_state else ()
    return Request(token_ids, sampler, is_new_message, context, cache_key, grammar, thoughts, forks)


def make_requests(
    target: Target,
    prompts: Iterable[Prompt],
    max_tokens: int | None,
    params: SamplingParams,
    ignore_end: bool,
    constraint: Constraint | None = None,
    continue_final_message: bool = False,
) -> list[Request]:
    """Like `make_request`, for each prompt. An error says which prompt is at fault."""
    _check_max_tokens(max_tokens)
    make = partial(make_request, constraint=constraint, continue_final_message=continue_final_message)
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise KogtuneError(f"prompts must be a list of prompts, not {type(prompts).__name__}; {_ONE_PROMPT}")
    requests = []
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, Mapping | Integral):
            kind = "message" if isinstance(prompt, Mapping) else "token id"
            raise KogtuneError(f"prompts[{index}] is a single {kind}, not a prompt; {_ONE_PROMPT}")
        try:
            requests.append(make(target, prompt, max_tokens, params, ignore_end))
        except KogtuneError as error:
            raise type(error)(f"prompts[{index}]: {error}") from None
    return requests


def warn_of_unused_filters(params: SamplingParams) -> None:
    if params.temperature == 0 and params.has_filter:
        log.warning("top_k, top_p and min_p change nothing at a temperature of 0; give a higher one.")


def checked_ids(target: Target, token_ids: Any) -> list[int]:
    """Return any sequence of token ids as a list, or raise if it is malformed or too long."""
    vocab = target.placement.spec.dims.vocab
    try:
        if isinstance(token_ids, bytes | Mapping):
            raise TypeError
        target.require_context(len(token_ids), f"{TOO_LONG}: a prompt of {len(token_ids):,} tokens")
        ids = [operator.index(token) for token in token_ids]
    except TypeError:
        raise KogtuneError("a prompt is text, a list of messages or a flat list of token ids") from None
    if not ids:
        raise KogtuneError("the prompt is empty; give at least one token")
    if (stray := next((token for token in ids if not 0 <= token < vocab), None)) is not None:
        raise KogtuneError(f"token id {stray} is outside the vocabulary of {vocab:,}")
    return ids


def _check_max_tokens(max_tokens: int | None) -> None:
    if max_tokens is not None and (not isinstance(max_tokens, Integral) or max_tokens < 1):
        raise KogtuneError(f"max_tokens must be a whole number of at least 1, not {max_tokens!r}")


def _encode(target: Target, prompt: Any, variables: Mapping[str, Any], is_continued: bool) -> tuple[list[int], bool]:
    """Return the prompt's token ids, and whether it is a chat."""
    if isinstance(prompt, str):
        _check_text(target, prompt)
        return checked_ids(target, target.tokenizer.encode(prompt)), False
    if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
        for number, message in enumerate(prompt, 1):
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(key), str) for key in ("role", "content")
            ):
                raise KogtuneError(f"message {number} must have a 'role' and a 'content', both text")
        values = (value for fields in (*prompt, variables) for value in fields.values())
        _check_text(target, "".join(map(_as_text, values)))
        return checked_ids(target, target.tokenizer.encode_chat(prompt, is_continued, **variables)), True
    return checked_ids(target, prompt), False


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)


def _check_text(target: Target, text: str) -> None:
    """Refuse text that isn't valid Unicode, or is far too long, without tokenizing all of it."""
    target.require_context(len(text) // _MAX_CHARACTERS_PER_TOKEN, f"{TOO_LONG}: a prompt of {len(text):,} characters")
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise KogtuneError(f"the prompt is not valid Unicode at character {error.start}; save it as UTF-8") from None
    if size > max(_USUAL_BYTES_PER_TOKEN * target.placement.max_context, _SLICE):
        # Tokenizing megabytes takes seconds and gigabytes. Tokenizing in slices overcounts, but by less than 2x.
        counts = (len(target.tokenizer.encode(text[at : at + _SLICE])) for at in range(0, len(text), _SLICE))
        for count in accumulate(counts):
            target.require_context(count // 2, f"{TOO_LONG}: a prompt of {len(text):,} characters")
