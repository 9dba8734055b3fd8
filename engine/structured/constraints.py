"""What a reply must match. Every kind of constraint is written as a Lark grammar, in llguidance's dialect."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Self

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from kogtune.engine.errors import ConstraintError, first_line
from kogtune.engine.structured.isolated import run_isolated
from kogtune.engine.structured.native import explained
from kogtune.engine.structured.schemas import enforceable
from kogtune.engine.text import harmony
from kogtune.engine.text.thoughts import Thoughts
from kogtune.engine.text.tokenizer import Tokenizer

MAX_CHARACTERS = 256 * 1024

# JSON is written on one line, with at most a space after a separator, so that a model can't loop on whitespace.
_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Without \u escapes a key has one spelling, so an additional property can't overwrite a declared one. But llguidance
# then leaves control characters out of constants and patterns, so a schema that may spell one keeps the escapes.
_SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf"\\'}
_CONTROL_CHARACTER = re.compile(r"\\u00[01]|\x7f|\\\\[avxuU]")
_TAG = re.compile(r"(<[^<>]+>)")
_LARK = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start[ \t]*:(?!:=))", re.MULTILINE)
# llguidance accepts these options of a rule, but they work only if the engine backtracks or changes its temperature.
_UNSUPPORTED_OPTION = re.compile(r"^[ \t]*[?!]?[\w-]+[ \t]*\[[^\]\n]{0,200}\b(stop|temperature)[ \t]*=", re.MULTILINE)


@dataclass(frozen=True)
class Constraint:
    """A grammar that a reply must match. Equal constraints share one compiled grammar."""

    lark: str  # the rules, of which `start` is the whole reply
    name: str = "grammar"  # what error messages call it
    has_headers: bool = False  # the rules write the headers of harmony's messages themselves

    @classmethod
    def json_schema(cls, schema: object) -> Self:
        """Match the JSON that is valid for a schema, which is a mapping or a pydantic model's class."""
        if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        if not isinstance(schema, Mapping | bool):
            raise ConstraintError(f"a JSON schema must be an object, not {type(schema).__name__}")
        return cls(f"start: {lark_json(schema)}", "JSON schema")

    @classmethod
    def json_object(cls) -> Self:
        return cls.json_schema({"type": "object"})

    @classmethod
    def regex(cls, pattern: str) -> Self:
        r"""Match the whole reply. As in a schema's `pattern`, `\d` and `\w` are ASCII."""
        _check_text(pattern, "regex")
        if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
            raise ConstraintError("the regex ends with a lone backslash")
        return cls(f"start: /{regex_to_lark(pattern, 'dw')}/" if pattern else 'start: ""', "regex")

    @classmethod
    def choice(cls, choices: Sequence[str]) -> Self:
        if isinstance(choices, str) or not choices or not all(isinstance(choice, str) for choice in choices):
            raise ConstraintError("the choices must be a list of one or more strings")
        _check_text("|".join(choices), "list of choices")
        return cls(f"start: CHOICE\nCHOICE: {' | '.join(map(lark_text, choices))}", "list of choices")

    @classmethod
    def grammar(cls, text: str) -> Self:
        """Read a Lark grammar, which has a rule `start:`, or else a GBNF one, which has `root ::=`."""
        _check_text(text, "grammar")
        text = text.removeprefix("\ufeff")  # a client that reads a file as UTF-8 keeps its BOM
        if not _LARK.search(text):
            return cls(_converted(_from_gbnf, text, "grammar"))
        if option := _UNSUPPORTED_OPTION.search(text):
            raise ConstraintError(f"the grammar uses {option[1]}=, which isn't supported")
        return cls(text)

    @property
    def expression(self) -> str:
        """Return this constraint as an expression, for use in a rule of a larger grammar."""
        return f"%lark {{\n{self.lark}\n}}"

    def after(self, thoughts: Thoughts | harmony.Channels, tokenizer: Tokenizer) -> Self:
        """Return a constraint that leaves the thoughts free, and applies this one once they have closed."""
        if isinstance(thoughts, harmony.Channels):
            return self._in_harmony(thoughts, tokenizer)
        opening, closing = (lark_marker(tokenizer, tag) for tag in (thoughts.opening, thoughts.closing))
        tag = lark_text(thoughts.closing)
        rules = [
            "start: thoughts answer" if thoughts.are_open else f"start: ({opening} thoughts)? answer",
            f"answer: {self.expression}",
            r"thoughts: until_closed /\n{1,2}/?",
            "TEXT: /(?s:.*)/",
        ]
        if closing == tag:
            rules += [f"until_closed[lazy]: TEXT {tag}"]
        else:  # a parser would also take the tag's spelling in ordinary tokens as the end, so that isn't allowed
            rules += [f"until_closed: THOUGHT {closing}", f"THOUGHT: TEXT & ~(TEXT {tag} TEXT)"]
        return type(self)("\n".join(rules), self.name)

    def _in_harmony(self, channels: harmony.Channels, tokenizer: Tokenizer) -> Self:
        if channels.is_in_answer and self.has_headers:
            raise ConstraintError("this model can't continue a final assistant message while its calls are constrained")
        if channels.is_in_answer:
            return self
        analysis, final = (
            lark_marker(tokenizer, harmony.CHANNEL + channel + harmony.MESSAGE)
            for channel in (harmony.ANALYSIS, harmony.FINAL)
        )
        rules = [
            "start: thoughts* answer" if self.has_headers else f"start: thoughts* {final} answer",
            f"answer: {self.expression}",
            f"thoughts: {analysis} TEXT {lark_marker(tokenizer, harmony.END + harmony.START + harmony.ROLE)}",
            "TEXT: /(?s:.*)/",
        ]
        return type(self)("\n".join(rules), self.name)


def lark_json(schema: object) -> str:
    """Return a Lark expression for the JSON that is valid for a schema. Raise if the schema can't be enforced."""
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, default=_as_dict)
    except RecursionError:
        raise ConstraintError("the JSON schema is nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise ConstraintError(f"the schema isn't JSON ({error})") from None
    _check_text(text, "JSON schema")
    return _converted(_from_json_schema, text, "JSON schema")


def lark_text(text: str) -> str:
    """Return a Lark expression for exactly this text, written in ordinary tokens."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def lark_marker(tokenizer: Tokenizer, marker: str) -> str:
    """Return a Lark expression for a marker such as `</tool_call>`, or a run of them such as `<|channel|>final`.

    Each tag is its own token if it has one, and otherwise its text.
    """
    pieces = [marker] if marker in tokenizer.markers else filter(None, _TAG.split(marker))
    tokens = tokenizer.markers
    return " ".join(f"<[{tokens[piece]}]>" if piece in tokens else lark_text(piece) for piece in pieces)


@lru_cache(maxsize=128)  # agents send the same tools with every request
def _converted(convert: Callable[[str], str], text: str, name: str) -> str:
    return run_isolated(partial(convert, text), name)


def _from_json_schema(text: str) -> str:
    schema = enforceable(json.loads(text))
    if len(rewritten := json.dumps(schema, ensure_ascii=False)) > 4 * MAX_CHARACTERS:
        raise ConstraintError("the JSON schema is too large once its references are followed")
    options = _WHITESPACE if _CONTROL_CHARACTER.search(rewritten) else _WHITESPACE | _SHORT_ESCAPES
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def _from_gbnf(text: str) -> str:
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # the converter raises bare Exceptions
        cause = explained(first_line(error))
        raise ConstraintError(f"the grammar has no Lark rule 'start:', and isn't valid GBNF: {cause}") from None


def _as_dict(value: object) -> dict[object, object]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it has a {type(value).__name__}")
    return dict(value)


def _check_text(text: object, name: str) -> None:
    if not isinstance(text, str):
        raise ConstraintError(f"the {name} must be text, not {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise ConstraintError(f"the {name} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ConstraintError(f"the {name} is not valid Unicode") from None
