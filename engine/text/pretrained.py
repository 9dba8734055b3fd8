"""A checkpoint's own tokenizer and chat templates, behind the `Tokenizer` interface."""

import re
from contextlib import suppress
from typing import Any

from kogtune.engine.errors import KogtuneError
from kogtune.engine.text.templates import refusing_messages
from kogtune.engine.text.tokenizer import Messages, Tokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_TAG = re.compile(r"<\S+>|\[\S+\]")  # other added tokens are ordinary text, such as runs of spaces
_FALLBACK_BYTE = re.compile(r"<0x([89A-F][0-9A-F])>")


class PretrainedTokenizer(Tokenizer):
    """Wraps a tokenizer that transformers has loaded."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.end_token = tokenizer.eos_token_id
        added = tokenizer.added_tokens_decoder
        self.special_tokens = frozenset(token for token, it in added.items() if it.special)
        self.markers = {it.content: token for token, it in added.items() if it.special or _is_tag(it.content)}
        self.has_byte_fallback = tokenizer.convert_tokens_to_string(["<0x41>"]) == "A"
        self.has_chat_template = bool(tokenizer.chat_template)
        with suppress(ValueError):  # raised if there is no template to use
            self.tool_template = tokenizer.get_chat_template(tools=[])
        self._turn_boundary = _turn_boundary(tokenizer)
        self._last_turns: dict[str, list[int]] = {}
        self._known_bytes: dict[tuple[int, bool], bytes | None] = {}

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, verbose=False)
        begin = self._tokenizer.bos_token_id
        # If the text starts with the BOS and the tokenizer adds one too, keep only one.
        doubled = ids[:2] == [begin, begin] and self._tokenizer.encode("")[:1] == [begin]
        return ids[doubled:]

    def encode_chat(self, messages: Messages, continue_final_message: bool = False, **variables: Any) -> list[int]:
        if not self.has_chat_template:
            raise KogtuneError("this checkpoint has no chat template; give the prompt as plain text")
        with refusing_messages():
            text = self._tokenizer.apply_chat_template(
                list(messages),
                add_generation_prompt=not continue_final_message,
                continue_final_message=continue_final_message,
                tokenize=False,
                **variables,
            )
        # Reuse the last chat's tokenized turns: tokenizing a long chat again is slower than prefilling its new turn.
        turns, known = self._turn_boundary.split(text) if self._turn_boundary else [text], self._last_turns
        self._last_turns = known = {turn: known.get(turn) or self._encode_turn(turn) for turn in set(turns)}
        return [token for turn in turns for token in known[turn]]

    def vocabulary(self) -> dict[int, str]:
        return {token: name for name, token in self._tokenizer.get_vocab().items()}

    def token_bytes(self, token: int, is_first: bool = False) -> bytes | None:
        if (token, is_first) not in self._known_bytes:
            self._known_bytes[token, is_first] = self._find_bytes(token, is_first)
        return self._known_bytes[token, is_first]

    def _encode_turn(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))  # the template has the BOS

    def _find_bytes(self, token: int, is_first: bool) -> bytes | None:
        """Work out a token's bytes.

        The tokenizer's decoder returns only text, with U+FFFD for part of a character. The bytes of such a token
        are read from its spelling in the vocabulary.
        """
        spelling: str | None = self._tokenizer.convert_ids_to_tokens(token)
        if spelling is None:  # embeddings are often padded past the vocabulary
            return None
        if token in self.special_tokens:
            return spelling.encode()
        if self.has_byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        before, decode = [] if is_first else ["a"], self._tokenizer.convert_tokens_to_string
        text: str = decode([*before, spelling])[len(before) :]
        if _REPLACEMENT in text and _REPLACEMENT not in spelling:
            return bytes(map(_BYTE_LEVEL.__getitem__, spelling))
        return text.encode()


def _is_tag(text: str) -> bool:
    return bool(_TAG.fullmatch(text)) and not text.startswith("<0x")


def _byte_level_alphabet() -> dict[str, int]:
    """Map each character of a byte-level vocabulary to its byte. Unprintable bytes are spelled U+0100 and up."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    moved = (byte for byte in range(256) if byte not in printable)
    return {chr(byte): byte for byte in printable} | {chr(code): byte for code, byte in enumerate(moved, 256)}


_BYTE_LEVEL = _byte_level_alphabet()


def _turn_boundary(tokenizer: Any) -> re.Pattern[str] | None:
    """Return a pattern that matches just before each end token, or None if splitting there could change the tokens."""
    end = tokenizer.added_tokens_decoder.get(tokenizer.eos_token_id)
    if not end or end.lstrip or end.normalized or end.single_word or tokenizer.split_special_tokens:
        return None
    return re.compile(f"(?={re.escape(end.content)})")
