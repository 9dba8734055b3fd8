"""The tokenizer interface, and the stand-ins for models that have no tokenizer files."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from kogtune.engine.errors import KogtuneError
from kogtune.engine.text.templates import refusing_messages, render

Messages = Sequence[Mapping[str, Any]]


class Tokenizer(ABC):
    """Encodes text and chats as token ids, and gives the bytes of each token."""

    end_token: int | None = None
    special_tokens: frozenset[int] = frozenset()
    markers: Mapping[str, int] = MappingProxyType({})  # the special tokens, and added tags such as `<think>`, by text
    has_byte_fallback = False  # as in SentencePiece, each byte of a broken character becomes a U+FFFD of its own
    has_chat_template = True
    tool_template = ""  # the Jinja source of the chat template for requests with tools

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def encode_chat(self, messages: Messages, continue_final_message: bool = False, **variables: Any) -> list[int]:
        """Encode a chat up to where the reply begins: in a new message, or at the end of the last one's text."""

    @abstractmethod
    def token_bytes(self, token: int, is_first: bool = False) -> bytes | None:
        """Return the token's UTF-8 bytes, which may be part of a character, or None if the id has no token.

        `is_first` marks the first token of a text, whose leading space SentencePiece drops.
        """

    def vocabulary(self) -> Mapping[int, str] | None:
        """Return each token's name, by which two tokenizers can be compared, or None if the tokens mean nothing."""
        return None

    def spell(self, token_ids: Sequence[int]) -> str:
        """Return the text of these tokens, including special tokens."""
        return b"".join(filter(None, map(self.token_bytes, token_ids))).decode(errors="replace")


class ByteTokenizer(Tokenizer):
    """The tokenizer of `shape:` models, whose output is meaningless. A token id decodes to its lowest byte."""

    def __init__(self, chat_template: str | None = None) -> None:
        self.tool_template = chat_template or ""

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_chat(self, messages: Messages, continue_final_message: bool = False, **variables: Any) -> list[int]:
        if self.tool_template:
            with refusing_messages():
                return self.encode(render(self.tool_template, messages, continue_final_message, **variables))
        text = "".join(f"{message['role']}: {message['content']}\n" for message in messages)
        return self.encode(text[:-1] if continue_final_message else text)

    def token_bytes(self, token: int, is_first: bool = False) -> bytes:
        return bytes([token % 256])


class NoTokenizer(Tokenizer):
    """Stands in for a missing tokenizer. Prompts must be token ids, and replies have no text."""

    def encode(self, text: str) -> list[int]:
        raise KogtuneError("this checkpoint has no tokenizer; add its tokenizer.json, or give the prompt as token ids")

    def encode_chat(self, messages: Messages, continue_final_message: bool = False, **variables: Any) -> list[int]:
        return self.encode("")

    def token_bytes(self, token: int, is_first: bool = False) -> None:
        return None
