"""Reads the file of `kogtune bench --prompts`."""

import json
from pathlib import Path
from typing import Any

from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.text.tokenizer import Messages

_MAX_CHARACTERS = 16_000_000
_FORMS = 'a string, a list of messages, or an object with "prompt" or "messages"'


def read_prompts(path: Path) -> dict[str, str | Messages]:
    """Return each prompt under its place in the file. Unless it is `.json` or `.jsonl`, each line is a prompt."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            if len(text := file.read(_MAX_CHARACTERS + 1)) > _MAX_CHARACTERS:
                raise KogtuneError(f"{path} has more than {_MAX_CHARACTERS:,} characters; time fewer prompts")
    except OSError as error:
        raise KogtuneError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise KogtuneError(f"{path} is not UTF-8; save it in that encoding") from None
    lines = enumerate(text.split("\n"), 1)
    items: dict[str, Any] = {f"{path}, line {number}": line.strip() for number, line in lines if line.strip()}
    if path.suffix.lower() == ".json" and items:
        if not isinstance(listed := _parsed(text, str(path)), list):
            raise KogtuneError(f"{path} must hold a list of prompts")
        items = {f"{path}, prompt {number}": item for number, item in enumerate(listed, 1)}
    elif path.suffix.lower() == ".jsonl":
        items = {place: _parsed(line, place) for place, line in items.items()}
    if not items:
        raise KogtuneError(f"{path} has no prompts")
    return {place: _prompt(item, place) for place, item in items.items()}


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise KogtuneError(f"{place} is not JSON: {first_line(error)}") from None


def _prompt(item: Any, place: str) -> str | Messages:
    prompt = item.get("messages", item.get("prompt")) if isinstance(item, dict) else item
    is_chat = isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt)
    if not prompt or not (is_chat or isinstance(prompt, str)):
        raise KogtuneError(f"{place} must be {_FORMS}")
    return prompt  # type: ignore[no-any-return]
