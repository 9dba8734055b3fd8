"""The tokenizer interface, and the stand-ins for models that have no tokenizer files."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from kogtune.engine.errors import KogtuneError

Messages = Sequence[Mapping[str, Any]]


class Tokenizer(ABC):
    """Encodes text and chats as token ids, and gives the bytes of each token."""

    end_token: int | None = None
    special_tokens: frozenset[int] = frozenset()
    has_byte_fallback = False  # as in SentencePiece, each byte of a broken character becomes a U+FFFD of its own
    has_chat_template = True
    tool_template = ""  # the Jinja source of the chat template for requests with tools

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def encode_chat(self, messages: Messages, **variables: Any) -> list[int]: ...

    @abstractmethod
    def token_bytes(self, token: int, is_first: bool = False) -> bytes | None:
        """Return the token's UTF-8 bytes, which may be part of a character, or None if the id has no token.

        `is_first` marks the first token of a text, whose leading space SentencePiece drops.
        """

    def spell(self, token_ids: Sequence[int]) -> str:
        """Return the text of these tokens, including special tokens."""
        return b"".join(filter(None, map(self.token_bytes, token_ids))).decode(errors="replace")


class ByteTokenizer(Tokenizer):
    """The tokenizer of `shape:` models, whose output is meaningless. A token id decodes to its lowest byte."""

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_chat(self, messages: Messages, **variables: Any) -> list[int]:
        return self.encode("".join(f"{message['role']}: {message['content']}\n" for message in messages))

    def token_bytes(self, token: int, is_first: bool = False) -> bytes:
        return bytes([token % 256])


class NoTokenizer(Tokenizer):
    """Stands in for a missing tokenizer. Prompts must be token ids, and replies have no text."""

    def encode(self, text: str) -> list[int]:
        raise KogtuneError("this checkpoint has no tokenizer; add its tokenizer.json, or give the prompt as token ids")

    def encode_chat(self, messages: Messages, **variables: Any) -> list[int]:
        return self.encode("")

    def token_bytes(self, token: int, is_first: bool = False) -> None:
        return None
