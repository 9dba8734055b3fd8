"""Text to token ids, and token ids back to text that never splits a character."""

import codecs
import json
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from kogtune.engine.errors import KogtuneError, first_line

Messages = Sequence[Mapping[str, Any]]

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER_FILES = ("*token*", "vocab.json", "merges.txt", "chat_template.*")
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Tokenizer(ABC):
    end_token: int | None = None
    has_chat_template = True
    tool_template = ""  # the source of the template that a chat with tools would go through

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def encode_chat(self, messages: Messages, **variables: Any) -> list[int]: ...

    @abstractmethod
    def decode(self, token_ids: Sequence[int]) -> str: ...


class ByteTokenizer(Tokenizer):
    """For shapes, whose output means nothing: a token is its lowest byte."""

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_chat(self, messages: Messages, **variables: Any) -> list[int]:
        return self.encode("".join(f"{message['role']}: {message['content']}\n" for message in messages))

    def decode(self, token_ids: Sequence[int]) -> str:
        return bytes(token % 256 for token in token_ids).decode(errors="replace")


class NoTokenizer(Tokenizer):
    """For a folder that has none: token ids in, token ids out."""

    def encode(self, text: str) -> list[int]:
        raise KogtuneError("this checkpoint has no tokenizer; add its tokenizer.json, or give the prompt as token ids")

    def encode_chat(self, messages: Messages, **variables: Any) -> list[int]:
        return self.encode("")

    def decode(self, token_ids: Sequence[int]) -> str:
        return ""


class PretrainedTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.end_token = tokenizer.eos_token_id
        self.has_chat_template = bool(tokenizer.chat_template)
        with suppress(ValueError):  # it has none
            self.tool_template = tokenizer.get_chat_template(tools=[])
        self._turn_end = _turn_end(tokenizer)
        self._last_turns: dict[str, list[int]] = {}

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, verbose=False)
        begin = self._tokenizer.bos_token_id
        # The text spelled out the BOS that the tokenizer also adds.
        doubled = ids[:2] == [begin, begin] and self._tokenizer.encode("")[:1] == [begin]
        return ids[doubled:]

    def encode_chat(self, messages: Messages, **variables: Any) -> list[int]:
        if not self.has_chat_template:
            raise KogtuneError("this checkpoint has no chat template; give the prompt as plain text")
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=True, tokenize=False, **variables
            )
        except Exception as error:  # a template may raise anything
            raise KogtuneError(f"the chat template refused the messages: {first_line(error)}") from error
        # Tokenizing a long chat again would take longer than prefilling its new turn.
        turns, known = self._turn_end.split(text) if self._turn_end else [text], self._last_turns
        self._last_turns = known = {turn: known.get(turn) or self._encode_turn(turn) for turn in set(turns)}
        return [token for turn in turns for token in known[turn]]

    def _encode_turn(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))  # the template has the BOS

    def decode(self, token_ids: Sequence[int]) -> str:
        # Cleaning up spaces would rewrite text that has already been streamed.
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


def _turn_end(tokenizer: Any) -> re.Pattern[str] | None:
    """Matches before each end token, if the text ahead of one is tokenized apart from the rest."""
    end = tokenizer.added_tokens_decoder.get(tokenizer.eos_token_id)
    if not end or end.lstrip or end.normalized or end.single_word or tokenizer.split_special_tokens:
        return None
    return re.compile(f"(?={re.escape(end.content)})")


def load_tokenizer(folder: Path, config: Mapping[str, Any]) -> Tokenizer:
    if not any((folder / name).exists() for name in _VOCABULARY_FILES):
        return NoTokenizer()
    from transformers import AutoConfig, AutoTokenizer  # seconds to import, and only a checkpoint's text needs it

    try:
        with _as_plain_utf8(folder) as readable:
            family = AutoConfig.for_model(config["model_type"])
            return PretrainedTokenizer(AutoTokenizer.from_pretrained(readable, config=family, trust_remote_code=False))
    except Exception as error:  # tokenizers raises bare Exceptions
        raise KogtuneError(f"can't load the tokenizer in {folder} ({first_line(error)}); download it again") from error


@contextmanager
def _as_plain_utf8(folder: Path) -> Iterator[Path]:
    """The folder, or a re-encoded copy of its tokenizer files if an editor left a BOM or UTF-16 in one."""
    files = {path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()}
    encodings = {path: _encoding(path) for path in files if path.suffix != ".model"}
    if set(encodings.values()) <= {"utf-8"}:
        yield folder
        return
    with TemporaryDirectory() as copy:
        for path in files:
            if path in encodings:
                (Path(copy) / path.name).write_text(path.read_text(encodings[path]), "utf-8")
            else:
                shutil.copy(path, copy)
        yield Path(copy)


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(len(codecs.BOM_UTF32)))


class TextStream:
    """Decodes a reply a token at a time, holding back a character until all of its bytes have come.

    A token's text can depend on the tokens before it (SentencePiece drops a leading space), so each is
    decoded in a window that starts at the last complete piece.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        self._window = list(context)
        # Byte fallback gives up on a whole run of bytes that starts in the middle of a character.
        while self._decode(self._window).startswith(_INCOMPLETE):
            del self._window[0]
        self._settled = len(self._window)  # tokens of the window that end on a whole character
        self._sent = len(self._decode(self._window))  # characters of the window

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_INCOMPLETE)
        piece = whole[self._sent :]
        self._sent += len(piece)
        if piece and whole == text:
            self._window = self._window[self._settled :]
            self._settled, self._sent = len(self._window), len(self._decode(self._window))
        return piece

    def flush(self) -> str:
        """Whatever is held back when the reply ends."""
        return self._decode(self._window)[self._sent :]
