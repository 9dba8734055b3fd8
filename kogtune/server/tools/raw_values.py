"""Types a value that a model wrote without JSON's quotes, by the schema of its parameter."""

import ast
import json
from dataclasses import dataclass
from typing import Any, Self

from kogtune.server.nesting import load_json
from kogtune.server.tools.schemas import JSON_TYPES, Schema, alternatives

WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
# llguidance runs out of room if it counts many characters while it also watches for a closing tag.
_MOST_COUNTED = 128


@dataclass(frozen=True)
class ValueType:
    """What a parameter's schema says about how its value is written."""

    options: list[Schema]  # each has one type
    # A grammar can hold raw text to the schema. If not, it has the model write JSON, and so quote a string.
    is_raw: bool
    is_exact: bool  # a value is valid if it is valid for one of the options

    @classmethod
    def of(cls, schema: object, root: Schema) -> Self:
        options, is_exact = alternatives(schema, root)
        strings = [each for each in options if each["type"] == "string"]
        others = [each for each in options if each["type"] not in ("string", "null")]
        if {"type": "string"} in strings:  # text that reads as another type must be valid as that type
            is_raw = all(len(each) == 1 for each in others)
        else:
            is_raw = bool(strings) and not others and all(map(_fits_raw_text, strings))
        return cls(options, is_exact and is_raw, is_exact)

    def allows(self, kind: str) -> bool:
        return any(each["type"] == kind for each in self.options)

    def words(self) -> list[str]:
        """Return the spellings of `true`, `false` and `null` that are sure to be valid."""
        options = [each for each in self.options if self.is_exact and not each.keys() & {"not", "if"}]
        return [
            word
            for word, value in WORDS.items()
            if any(type(value) in JSON_TYPES[it["type"]] and value in it.get("enum", [value]) for it in options)
        ]

    def is_string(self, start: str) -> bool:
        """Return whether every value that begins with this text is a string, as it stands."""
        if not self.allows("string"):
            return False
        if self.is_raw and all(each["type"] == "string" for each in self.options):
            return True
        if not (start := start.lstrip()):
            return False
        kinds = {"{": ["object"], "[": ["array"], '"': [] if self.is_raw else ["string"]}.get(start[0], [])
        kinds = ["integer", "number"] if start[0] in "-0123456789" else kinds
        return not any(map(self.allows, kinds)) and not any(word.startswith(start.rstrip()) for word in WORDS)

    def to_json(self, text: str) -> str:
        """Return the value's JSON. Text that fits none of the schema's types stays a string, for the tool to refuse."""
        try:
            value, written = _parse(text.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return json.dumps(text, ensure_ascii=False)
        fits = any(type(value) in JSON_TYPES[each["type"]] for each in self.options)
        if self.allows("string") and (not fits or (self.is_raw and isinstance(value, str))):
            return json.dumps(text, ensure_ascii=False)
        return written


def _fits_raw_text(schema: Schema) -> bool:
    limits = {key: value for key, value in schema.items() if key != "type"}
    return set(limits) == {"enum"} or (set(limits) == {"minLength"} and limits["minLength"] in range(_MOST_COUNTED))


def _parse(text: str) -> tuple[Any, str]:
    """Return a value and its JSON. Qwen's templates print some values as Python does, so models write them so too."""
    if text in WORDS:
        return WORDS[text], json.dumps(WORDS[text])
    try:
        json.loads(text, parse_constant=_refuse)
    except ValueError:
        if not text.startswith(("[", "{")):
            raise
        text = json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
    return load_json(text), text


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} isn't JSON")
