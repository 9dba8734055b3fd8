"""A model's tokens, in the form that llguidance indexes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Self

from llguidance import LLTokenizer, TokenizerWrapper

from kogtune.engine.text.tokenizer import Tokenizer

_SPECIAL_PREFIX = b"\xff"  # llguidance takes a token that starts with this byte as special. UTF-8 never has it.


@dataclass(frozen=True)
class Vocabulary:
    """What a grammar needs in order to compile. It is small enough to send to a child process."""

    size: int  # the width of the LM head, which may differ from the tokenizer's size
    end_tokens: tuple[int, ...]
    # These never match text. Inside a JSON string, the detokenizer would drop one or a tool parser would act on it.
    special_tokens: tuple[tuple[int, bytes], ...]

    @classmethod
    def of(cls, tokenizer: Tokenizer, size: int, end_tokens: Collection[int]) -> Self:
        special = sorted({*tokenizer.special_tokens, *tokenizer.markers.values(), *end_tokens})
        spelled = tuple((token, tokenizer.token_bytes(token) or b"<>") for token in special if token < size)
        return cls(size, tuple(sorted(end_tokens)), spelled)

    def index(self, tokenizer: Tokenizer | None = None) -> LLTokenizer:
        """Build llguidance's tries. Without the tokenizer they have only the special tokens, and give no masks.

        The bytes are those that the detokenizer writes, so a reply's text is what the grammar matched.
        """
        tokens = [_text_bytes(tokenizer, token) for token in range(self.size)] if tokenizer else [b""] * self.size
        for token, data in self.special_tokens:
            tokens[token] = _SPECIAL_PREFIX + data
        source = _Tokens(tokens=tokens, eos_token_id=self.end_tokens[0], bos_token_id=None)
        return LLTokenizer(TokenizerWrapper(source), eos_token=list(self.end_tokens))


class _Tokens(SimpleNamespace):
    def __call__(self, text: str | bytes) -> Sequence[int]:
        """Tokenize nothing: llguidance needs this only to force tokens, which the compiler turns off."""
        return []


def _text_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """Return the token's bytes, or none, which no mask allows."""
    data = tokenizer.token_bytes(token) or b""
    return b"" if data.startswith(_SPECIAL_PREFIX) else data
