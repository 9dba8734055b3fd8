"""Turns what a caller passed into token ids and sampling settings, or says what is wrong with it."""

import operator
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from kogtune.engine.errors import KogtuneError
from kogtune.engine.sampling import Sampling
from kogtune.engine.target import Target
from kogtune.engine.text import Messages

Prompt = str | Messages | Sequence[int]

MAX_TEMPERATURE = 1000
_MAX_CHARACTERS_PER_TOKEN = 64  # text longer than this for each position is refused without tokenizing it


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    sampling: Sampling
    is_chat: bool

    @property
    def context(self) -> int:
        return len(self.prompt) + self.sampling.max_tokens


def make_request(
    target: Target, prompt: Prompt, max_tokens: int, temperature: float, seed: int | None, end_tokens: frozenset[int]
) -> Request:
    if not isinstance(max_tokens, Integral) or max_tokens < 1:
        raise KogtuneError(f"max_tokens must be a whole number of at least 1, not {max_tokens!r}")
    if not isinstance(temperature, Real) or not 0 <= temperature <= MAX_TEMPERATURE:
        raise KogtuneError(f"temperature must be from 0 to {MAX_TEMPERATURE}, not {temperature!r}")
    if seed is not None and not isinstance(seed, Integral):
        raise KogtuneError(f"seed must be a whole number, not {seed!r}")
    token_ids, is_chat = _encode(target, prompt)
    target.require_context(len(token_ids) + 1, f"a prompt of {len(token_ids):,} tokens, with one more for the reply,")
    room = target.placement.max_context - len(token_ids)
    seed = secrets.randbits(64) if seed is None else int(seed) % 2**64
    return Request(token_ids, Sampling(min(int(max_tokens), room), float(temperature), seed, end_tokens), is_chat)


def end_tokens(target: Target) -> frozenset[int]:
    named = target.source.end_tokens() | {target.tokenizer.end_token}
    return frozenset(token for token in named if token is not None and 0 <= token < target.placement.spec.dims.vocab)


def checked_ids(target: Target, token_ids: Any) -> list[int]:
    vocab = target.placement.spec.dims.vocab
    try:
        if isinstance(token_ids, bytes | Mapping):
            raise TypeError
        target.require_context(len(token_ids), f"a prompt of {len(token_ids):,} tokens")
        ids = [operator.index(token) for token in token_ids]
    except TypeError:
        raise KogtuneError("a prompt is text, a list of messages or a flat list of token ids") from None
    if not ids:
        raise KogtuneError("the prompt is empty; give at least one token")
    if (stray := next((token for token in ids if not 0 <= token < vocab), None)) is not None:
        raise KogtuneError(f"token id {stray} is outside the vocabulary of {vocab:,}")
    return ids


def _encode(target: Target, prompt: Any) -> tuple[list[int], bool]:
    if isinstance(prompt, str):
        _check_text(target, prompt)
        return checked_ids(target, target.tokenizer.encode(prompt)), False
    if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
        for number, message in enumerate(prompt, 1):
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(key), str) for key in ("role", "content")
            ):
                raise KogtuneError(f"message {number} must have a 'role' and a 'content', both text")
        _check_text(target, "".join(message["role"] + message["content"] for message in prompt))
        return checked_ids(target, target.tokenizer.encode_chat(prompt)), True
    return checked_ids(target, prompt), False


def _check_text(target: Target, text: str) -> None:
    target.require_context(len(text) // _MAX_CHARACTERS_PER_TOKEN, f"a prompt of {len(text):,} characters")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise KogtuneError(f"the prompt is not valid Unicode at character {error.start}; save it as UTF-8") from None
