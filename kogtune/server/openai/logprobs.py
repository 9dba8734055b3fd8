"""Writes log-probabilities as JSON text, in the formats of chat completions and of completions.

A stream does this for every token, so each token's spelling is encoded once and kept.
"""

import json
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from kogtune.engine.sampling.logprobs import TokenLogprobs
from kogtune.engine.text.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class _Spelling(NamedTuple):
    text: str  # a JSON string
    fields: str  # the `token` and `bytes` of a chat's entry
    characters: int  # that start in this token


def chat_logprobs(tokenizer: Tokenizer, tokens: Sequence[TokenLogprobs]) -> str:
    def entry(token: int, logprob: float) -> str:
        return f'{_spelling(tokenizer, token).fields}, "logprob": {_number(logprob)}'

    entries = (
        f'{{{entry(it.id, it.logprob)}, "top_logprobs": {_array([f"{{{entry(*top)}}}" for top in it.top])}}}'
        for it in tokens
    )
    return f'{{"content": {_array(entries)}, "refusal": null}}'


def completion_logprobs(tokenizer: Tokenizer, tokens: Sequence[TokenLogprobs], offsets: Iterable[int]) -> str:
    texts = _array([_spelling(tokenizer, it.id).text for it in tokens])
    logprobs = _array(["null" if math.isnan(it.logprob) else _number(it.logprob) for it in tokens])
    tops = _array([_alternatives(tokenizer, it) for it in tokens])
    starts = _array(map(str, offsets))
    return f'{{"tokens": {texts}, "token_logprobs": {logprobs}, "top_logprobs": {tops}, "text_offset": {starts}}}'


class TextOffsets:
    """Works out where in a choice's text each of its tokens starts."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._end = tokenizer, 0

    def of_prompt(self, tokens: Sequence[TokenLogprobs], text: str) -> list[int]:
        """Count back from the end of the text, as the tokenizer may have put a BOS or a space before its start."""
        widths = [_spelling(self._tokenizer, it.id).characters for it in tokens]
        self._end = len(text)
        return [max(start, 0) for start in accumulate(widths, initial=self._end - sum(widths))][:-1]

    def of_reply(self, tokens: Sequence[TokenLogprobs]) -> list[int]:
        starts = []
        for token in tokens:
            starts.append(self._end)
            if token.id not in self._tokenizer.special_tokens:  # a reply's text leaves these out
                self._end += _spelling(self._tokenizer, token.id).characters
        return starts


def token_text(tokenizer: Tokenizer, token: int) -> str:
    data = tokenizer.token_bytes(token) or b""
    try:
        return data.decode()
    except UnicodeDecodeError:  # it has part of a character, which OpenAI spells like this
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _alternatives(tokenizer: Tokenizer, token: TokenLogprobs) -> str:
    """Return the likeliest tokens and the chosen one, by their text. Of two with the same text, the first is kept."""
    if math.isnan(token.logprob):
        return "null"
    by_text: dict[str, float] = {}
    for other, logprob in (*token.top, (token.id, token.logprob)):
        by_text.setdefault(_spelling(tokenizer, other).text, logprob)
    return "{" + ", ".join([f"{text}: {_number(logprob)}" for text, logprob in by_text.items()]) + "}"


@lru_cache(maxsize=1 << 18)
def _spelling(tokenizer: Tokenizer, token: int) -> _Spelling:
    data = tokenizer.token_bytes(token) or b""
    text = json.dumps(token_text(tokenizer, token))
    return _Spelling(text, f'"token": {text}, "bytes": {list(data)}', len(data.translate(None, _CONTINUATION_BYTES)))


def _number(logprob: float) -> str:
    return str(logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE)


def _array(items: Iterable[str]) -> str:
    return f"[{', '.join(items)}]"
