"""A checkpoint's own tokenizer and chat templates, as transformers loads them."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.loader.files import SMALL_FILES, ModelFiles
from kogtune.engine.model.settings import Config, flag
from kogtune.engine.text.tokenizer import Messages, NoTokenizer, Tokenizer

_VOCABULARY_FILES = "tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json"
_SETTINGS_FILE = "tokenizer_config.json"
_FLAGS = "add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "split_special_tokens"
_BROKEN = "\N{REPLACEMENT CHARACTER}"
_FALLBACK_BYTE = re.compile(r"<0x([89A-F][0-9A-F])>")


class PretrainedTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.end_token = tokenizer.eos_token_id
        self.special_tokens = frozenset(token for token, it in tokenizer.added_tokens_decoder.items() if it.special)
        self.has_byte_fallback = tokenizer.convert_tokens_to_string(["<0x41>"]) == "A"
        self.has_chat_template = bool(tokenizer.chat_template)
        with suppress(ValueError):  # it has none
            self.tool_template = tokenizer.get_chat_template(tools=[])
        self._turn_end = _turn_end(tokenizer)
        self._last_turns: dict[str, list[int]] = {}
        self._known_bytes: dict[tuple[int, bool], bytes | None] = {}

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

    def token_bytes(self, token: int, is_first: bool = False) -> bytes | None:
        if (token, is_first) not in self._known_bytes:
            self._known_bytes[token, is_first] = self._find_bytes(token, is_first)
        return self._known_bytes[token, is_first]

    def _encode_turn(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))  # the template has the BOS

    def _find_bytes(self, token: int, is_first: bool) -> bytes | None:
        """Ask the tokenizer's decoder, which gives only text. Where that is broken, read the vocabulary's spelling."""
        spelling: str | None = self._tokenizer.convert_ids_to_tokens(token)
        if spelling is None:  # embeddings are often padded past the vocabulary
            return None
        if token in self.special_tokens:
            return spelling.encode()
        if self.has_byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        before, decode = [] if is_first else ["a"], self._tokenizer.convert_tokens_to_string
        text: str = decode([*before, spelling])[len(before) :]
        if _BROKEN in text and _BROKEN not in spelling:
            return bytes(map(_BYTE_LEVEL.__getitem__, spelling))
        return text.encode()


def _byte_level_alphabet() -> dict[str, int]:
    """The byte for each character of a byte-level vocabulary. Those that don't print are moved to U+0100 and up."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    moved = (byte for byte in range(256) if byte not in printable)
    return {chr(byte): byte for byte in printable} | {chr(code): byte for code, byte in enumerate(moved, 256)}


_BYTE_LEVEL = _byte_level_alphabet()


def _turn_end(tokenizer: Any) -> re.Pattern[str] | None:
    """Matches before each end token, if the text ahead of one is tokenized apart from the rest."""
    end = tokenizer.added_tokens_decoder.get(tokenizer.eos_token_id)
    if not end or end.lstrip or end.normalized or end.single_word or tokenizer.split_special_tokens:
        return None
    return re.compile(f"(?={re.escape(end.content)})")


def load_tokenizer(files: ModelFiles, config: Config) -> Tokenizer:
    if not any((files.folder / name).exists() for name in _VOCABULARY_FILES):
        return NoTokenizer()
    # Seconds to import, and only a checkpoint's text needs it.
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    family = (CONFIG_MAPPING[name] if (name := config["model_type"]) in CONFIG_MAPPING else PreTrainedConfig)()
    family.tokenizer_class = config.get("tokenizer_class")
    corrected = _corrected_settings(files)
    try:
        with _readable_folder(files.folder, corrected) as folder:
            return PretrainedTokenizer(AutoTokenizer.from_pretrained(folder, config=family, trust_remote_code=False))
    except Exception as error:  # tokenizers raises bare Exceptions
        cause = first_line(error)
        raise KogtuneError(f"can't load the tokenizer in {files.folder} ({cause}); download it again") from error


def _corrected_settings(files: ModelFiles) -> Config | None:
    """The tokenizer's settings, if a flag among them is loosely typed. transformers would take "false" for true."""
    settings = files.read_json(_SETTINGS_FILE) or {}
    loose = [key for key in _FLAGS if not isinstance(settings.get(key), bool | None)]
    return settings | {key: flag(settings, key, file=_SETTINGS_FILE) for key in loose} if loose else None


@contextmanager
def _readable_folder(folder: Path, settings: Config | None) -> Iterator[Path]:
    """The folder, or a copy of its small files with these settings and in plain UTF-8, as transformers reads them."""
    encodings = {path: _encoding(path) for pattern in SMALL_FILES for path in folder.glob(pattern) if path.is_file()}
    if settings is None and set(encodings.values()) <= {"utf-8"}:
        yield folder
        return
    with TemporaryDirectory() as scratch:
        for path, encoding in encodings.items():
            (copy := scratch / path.relative_to(folder)).parent.mkdir(exist_ok=True)
            copy.write_bytes(path.read_bytes() if encoding == "utf-8" else path.read_text(encoding, "replace").encode())
        if settings is not None:
            Path(scratch, _SETTINGS_FILE).write_text(json.dumps(settings), "utf-8")
        yield Path(scratch)


def _encoding(path: Path) -> str:
    """A SentencePiece model is binary, and so is left as it is."""
    with path.open("rb") as file:
        return "utf-8" if path.suffix == ".model" else json.detect_encoding(file.read(len(codecs.BOM_UTF32)))
