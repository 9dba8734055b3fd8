"""Writes the grammar for Gemma 4's values that are valid for a schema.

The model's own syntax is used wherever the schema is simple enough, and JSON elsewhere. `gemma_parser` reads both.
"""

import json

from kogtune.engine.structured.constraints import lark_text
from kogtune.engine.structured.schemas import enforceable
from kogtune.server.tools.gemma_parser import NOT_BARE, QUOTE
from kogtune.server.tools.reader import LONGEST_RUN
from kogtune.server.tools.rules import Rules
from kogtune.server.tools.schemas import Schema, alternatives, standalone

_DEEPEST = 6  # deeper values are JSON, so that the rules of a recursive schema end
_MOST_COUNTED = 128  # a list with a higher bound is JSON, because each counted item is a rule
_BARE_KEY = rf"/[^\s:{{}}\[\],\x22<]{{1,{LONGEST_RUN}}}/"


def object_rule(rules: Rules, schema: Schema) -> str:
    """Match a call's arguments, with their braces."""
    rewritten = enforceable(schema)  # every reference now points into its `$defs`
    return _Values(rules, rewritten).value({"allOf": rewritten["allOf"]}, depth=0)


def label_text(label: str, ending: str) -> str:
    """Match a key or a tool's name, which is bare if it can be. `ending` is the character that will follow it."""
    is_bare = 0 < len(label) <= LONGEST_RUN and label == label.strip() and set(label).isdisjoint(NOT_BARE + ending)
    return lark_text(label if is_bare else json.dumps(label, ensure_ascii=False))


class _Values:
    def __init__(self, rules: Rules, root: Schema) -> None:
        self._rules, self._root = rules, root
        self._known: dict[tuple[str, int], str] = {}

    def value(self, schema: Schema | bool, depth: int) -> str:
        if (key := (json.dumps(schema), depth)) not in self._known:
            options, is_exact = alternatives(schema, self._root)
            if is_exact and depth <= _DEEPEST:
                self._known[key] = self._rules.one_of(self._of_one_type(it, depth) for it in options)
            else:
                self._known[key] = self._json(schema)
        return self._known[key]

    def _of_one_type(self, schema: Schema, depth: int) -> str:
        rules, limits = self._rules, schema.keys() - {"type"}
        match schema["type"]:
            case "string" if not limits:
                return f"{rules.marker(QUOTE)} {rules.after(rules.text_without(QUOTE), QUOTE)}"
            case "string" if limits == {"enum"} and all(it and "<" not in it for it in schema["enum"]):
                choice = rules.terminal(" | ".join(map(lark_text, schema["enum"])))
                return f"{rules.marker(QUOTE)} {choice} {rules.marker(QUOTE)}"
            case "array" if limits <= {"items", "minItems", "maxItems"} and _is_countable(schema):
                return self._list(schema, depth)
            case "object" if limits <= {"properties", "required", "additionalProperties"}:
                return self._object(schema, depth)
        return self._json(schema)

    def _list(self, schema: Schema, depth: int) -> str:
        item, least = self.value(schema.get("items", True), depth + 1), schema.get("minItems", 0)
        most_after_first = schema["maxItems"] - 1 if "maxItems" in schema else ""
        items = f'{item} ("," {item}){{{max(least - 1, 0)},{most_after_first}}}' if most_after_first != 0 else item
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _object(self, schema: Schema, depth: int) -> str:
        """Match the members in the order of their keys, as the templates list them and so as the model writes them."""
        listed, needed = schema.get("properties", {}), set(schema.get("required", []))
        others = schema.get("additionalProperties", True)
        if not listed and not needed and others is not False:
            any_key = self._rules.one_of([_BARE_KEY, self._of_one_type({"type": "string"}, depth)])
            member = self._rules.rule(f'{any_key} ":" {self.value(others, depth + 1)}')
            return f'"{{" ({member} ("," {member})*)? "}}"'
        keys = [key for key in listed | dict.fromkeys(sorted(needed)) if key in needed or listed[key] is not False]
        # Built from the last key back: `rest` is the members after this one, and `starts` the ways to begin from here.
        starts, rest = ['"}"'], '"}"'
        for key in sorted(keys, key=str.lower, reverse=True):
            member = f'{label_text(key, ":")} ":" {self.value(listed.get(key, others), depth + 1)}'
            starts = [f"{member} {rest}", *([] if key in needed else starts)]
            rest = self._rules.rule(f'("," {member}){"" if key in needed else "?"} {rest}')
        return f'"{{" {self._rules.one_of(starts)}'

    def _json(self, schema: Schema | bool) -> str:
        return self._rules.json(standalone(schema, self._root))


def _is_countable(array: Schema) -> bool:
    least, most = array.get("minItems", 0), array.get("maxItems", _MOST_COUNTED)
    are_whole = type(least) is type(most) is int
    return are_whole and 0 <= least <= most <= _MOST_COUNTED and most > 0 and array.get("items") is not False
