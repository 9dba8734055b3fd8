"""Text to token ids, and token ids back to text that never splits a character."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from kogtune.engine.errors import KogtuneError

Messages = Sequence[Mapping[str, Any]]

_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), "\N{REPLACEMENT CHARACTER}")


class Tokenizer(ABC):
    end_token: int | None = None
    special_tokens: frozenset[int] = frozenset()
    has_byte_fallback = False  # as in SentencePiece, each byte of a broken character becomes a U+FFFD of its own
    has_chat_template = True
    tool_template = ""  # the source of the template that a chat with tools would go through

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def encode_chat(self, messages: Messages, **variables: Any) -> list[int]: ...

    @abstractmethod
    def token_bytes(self, token: int, is_first: bool = False) -> bytes | None:
        """The token in UTF-8, which may be part of a character, or None if the id has no token.

        SentencePiece drops the leading space of a text's first token.
        """

    def spell(self, token_ids: Sequence[int]) -> str:
        """The text of these tokens, with special ones spelled out."""
        return b"".join(filter(None, map(self.token_bytes, token_ids))).decode(errors="replace")


class ByteTokenizer(Tokenizer):
    """For shapes, whose output means nothing: a token is its lowest byte."""

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_chat(self, messages: Messages, **variables: Any) -> list[int]:
        return self.encode("".join(f"{message['role']}: {message['content']}\n" for message in messages))

    def token_bytes(self, token: int, is_first: bool = False) -> bytes:
        return bytes([token % 256])


class NoTokenizer(Tokenizer):
    """For a folder that has none: token ids in, token ids out."""

    def encode(self, text: str) -> list[int]:
        raise KogtuneError("this checkpoint has no tokenizer; add its tokenizer.json, or give the prompt as token ids")

    def encode_chat(self, messages: Messages, **variables: Any) -> list[int]:
        return self.encode("")

    def token_bytes(self, token: int, is_first: bool = False) -> None:
        return None


class TextStream:
    """Detokenizes a reply a token at a time, without its special tokens.

    A token costs constant time, and only the bytes of an incomplete character (at most three) are held back.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        """`context` is the end of the text that the reply continues."""
        self._tokenizer, self._is_first = tokenizer, True
        errors = "surrogateescape" if tokenizer.has_byte_fallback else "replace"
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors)
        for token in context:
            self.push(token)

    def push(self, token: int) -> str:
        tokenizer = self._tokenizer
        if token in tokenizer.special_tokens or (data := tokenizer.token_bytes(token, self._is_first)) is None:
            return ""
        self._is_first = False
        return self._utf8.decode(data).translate(_ESCAPED_BYTES)

    def flush(self) -> str:
        """Whatever is held back when the reply ends."""
        return self._utf8.decode(b"", final=True).translate(_ESCAPED_BYTES)
