"""Writes the grammar for `<parameter=KEY>VALUE</parameter>` elements that `xml_parser` reads as valid arguments."""

from kogtune.engine.errors import ConstraintError
from kogtune.engine.structured.constraints import lark_text
from kogtune.engine.structured.schemas import enforceable
from kogtune.server.tools.raw_values import ValueType
from kogtune.server.tools.reader import LONGEST_RUN
from kogtune.server.tools.rules import ANY_TEXT, Rules
from kogtune.server.tools.schemas import Schema, alternatives, property_of, standalone
from kogtune.server.tools.xml_parser import END_FUNCTION, END_PARAMETER, PARAMETER

_OPENING, _CLOSING, _END = (lark_text(f"\n{tag}") for tag in (PARAMETER, END_PARAMETER, END_FUNCTION))
# A closing tag ends a value if it starts a line, or if another tag follows it.
_ENDS_VALUE = (
    rf'({ANY_TEXT} "\n")? "{END_PARAMETER}" | {ANY_TEXT} "{END_PARAMETER}" /\s*/ ("{PARAMETER}" | "{END_FUNCTION}")'
)
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}


def parameters_rule(rules: Rules, schema: Schema) -> str:
    """Match the parameters in the schema's order, and then the tag that ends the function."""
    rewritten = enforceable(schema)  # every reference now points into its `$defs`
    [shape, *others], is_exact = alternatives(rewritten, rewritten)
    if others or not is_exact or not _OBJECT_KEYWORDS.issuperset(shape):
        raise ConstraintError(
            "this model writes its arguments one by one, so the top level of a schema may have only "
            "'properties', 'required' and 'additionalProperties'"
        )
    properties, required = shape.get("properties", {}), shape.get("required", [])
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise ConstraintError("the JSON schema's 'required' must be a list of strings")
    additional, needed = shape.get("additionalProperties", True), set(required)

    def value(key: str) -> str:
        own = standalone(properties.get(key, additional), rewritten)
        return _value_rule(rules, ValueType.of(property_of(schema, key), schema), own)

    keys = [key for key in properties | dict.fromkeys(required) if key in needed or properties[key] is not False]
    elements = [rf'({_OPENING} {name_text(key)} "\n" {value(key)}){"" if key in needed else "?"}' for key in keys]
    if not properties and not required and additional is not False:
        elements = [rf"({_OPENING} /[^>\n]{{1,{LONGEST_RUN}}}>\n/ {value('')})*"]
    return rules.rule(" ".join([*elements, _END]))


def name_text(name: str) -> str:
    """Match a function's name or a parameter's, and the bracket after it."""
    if not 0 < len(name) <= LONGEST_RUN or ">" in name or "\n" in name:
        raise ConstraintError(
            f"this model writes names in tags, which can't hold {name[:100]!r}; "
            f"use 1 to {LONGEST_RUN} characters, with no '>' or newline"
        )
    return lark_text(f"{name}>")


def _value_rule(rules: Rules, value_type: ValueType, schema: Schema) -> str:
    """Match a value and its closing tag."""
    words = [lark_text(word) for word in value_type.words()]
    if not value_type.is_raw:
        return f"({' | '.join([rules.json(schema), *words])}) {_CLOSING}"
    text = rules.terminal(f"{ANY_TEXT} & ~(({_ENDS_VALUE}) {ANY_TEXT})")
    strings = [each for each in value_type.options if each["type"] == "string"]
    if {"type": "string"} in strings:
        return rules.terminal(f'{text} {_CLOSING} | "{END_PARAMETER}"')
    return rules.terminal(f"({text} & ({' | '.join([*map(_string_terminal, strings), *words])})) {_CLOSING}")


def _string_terminal(schema: Schema) -> str:
    if "enum" in schema:
        return " | ".join(map(lark_text, schema["enum"]))
    return f"/(?s:.){{{int(schema['minLength'])},}}/"
