"""Loads a checkpoint's tokenizer and chat templates with transformers."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.loader.files import SMALL_FILES, ModelFiles
from kogtune.engine.model.settings import Config, flag
from kogtune.engine.text.pretrained import PretrainedTokenizer
from kogtune.engine.text.tokenizer import NoTokenizer, Tokenizer

_VOCABULARY_FILES = "tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json"
_SETTINGS_FILE = "tokenizer_config.json"
_FLAGS = "add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "split_special_tokens"


def load_tokenizer(files: ModelFiles, config: Config, chat_template: str | None = None) -> Tokenizer:
    """Return the checkpoint's tokenizer, or a `NoTokenizer` if it has no vocabulary file.

    `chat_template` replaces all of the checkpoint's templates, including one for tools.
    """
    if not any((files.folder / name).exists() for name in _VOCABULARY_FILES):
        return NoTokenizer()
    # transformers takes seconds to import, and only a checkpoint's tokenizer needs it.
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    family = (CONFIG_MAPPING[name] if (name := config["model_type"]) in CONFIG_MAPPING else PreTrainedConfig)()
    family.tokenizer_class = config.get("tokenizer_class")
    corrected = _corrected_settings(files)
    try:
        with _readable_folder(files.folder, corrected) as folder:
            loaded = AutoTokenizer.from_pretrained(folder, config=family, trust_remote_code=False)
            loaded.chat_template = chat_template or loaded.chat_template
            return PretrainedTokenizer(loaded)
    except Exception as error:  # tokenizers raises bare Exceptions
        cause = first_line(error)
        raise KogtuneError(f"can't load the tokenizer in {files.folder} ({cause}); download it again") from error


def _corrected_settings(files: ModelFiles) -> Config | None:
    """Return the tokenizer's settings with loosely typed flags made bools, or None if no flag needs that.

    transformers would read the string "false" as true.
    """
    settings = files.read_json(_SETTINGS_FILE) or {}
    loose = [key for key in _FLAGS if not isinstance(settings.get(key), bool | None)]
    return settings | {key: flag(settings, key, file=_SETTINGS_FILE) for key in loose} if loose else None


@contextmanager
def _readable_folder(folder: Path, settings: Config | None) -> Iterator[Path]:
    """Yield a folder that transformers reads correctly.

    That is `folder` itself, unless `settings` are given or a file isn't plain UTF-8. Then it is a temporary copy of the
    small files, in UTF-8 and with those settings.
    """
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
    """Detect the file's encoding. A binary SentencePiece model counts as UTF-8, so that it is copied unchanged."""
    with path.open("rb") as file:
        return "utf-8" if path.suffix == ".model" else json.detect_encoding(file.read(len(codecs.BOM_UTF32)))
