"""Incremental detokenization that never splits a character."""

import codecs
from collections.abc import Sequence

from kogtune.engine.text.tokenizer import Tokenizer

# "surrogateescape" decodes each invalid byte to one of these code points, which gives one U+FFFD per byte.
_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), "\N{REPLACEMENT CHARACTER}")


class Detokenizer:
    """Turns a reply into text one token at a time, skipping special tokens.

    A token costs constant time, and only the bytes of an incomplete character (at most three) are held back.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = (), keeps_space: bool = False) -> None:
        """`context` holds the last tokens of the text that the reply continues. Their own text is discarded.

        With `keeps_space`, the first token keeps the leading space that SentencePiece would drop.
        """
        self._tokenizer, self._is_first = tokenizer, not keeps_space
        errors = "surrogateescape" if tokenizer.has_byte_fallback else "replace"
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors)
        for token in context:
            self.push(token)

    def push(self, token: int) -> str:
        """Return the text that this token completes, which may be empty."""
        tokenizer = self._tokenizer
        if token in tokenizer.special_tokens or (data := tokenizer.token_bytes(token, self._is_first)) is None:
            return ""
        self._is_first = False
        return self._utf8.decode(data).translate(_ESCAPED_BYTES)

    def flush(self) -> str:
        """End the reply, and return any incomplete character as U+FFFD."""
        return self._utf8.decode(b"", final=True).translate(_ESCAPED_BYTES)
