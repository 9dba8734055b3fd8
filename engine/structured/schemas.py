"""Rewrites a JSON schema into the keywords that llguidance enforces exactly, or refuses it.

A rewrite may allow fewer values than the schema does, but never more, so a reply is valid for the original.
"""

from collections.abc import Iterator
from itertools import count
from typing import Any, NoReturn
from urllib.parse import unquote

from kogtune.engine.errors import ConstraintError
from kogtune.engine.structured.endings import Schema, assume_types, check_finite, close_objects
from kogtune.engine.structured.formats import FORMATS, UNSUPPORTED_FORMATS

MAX_DEPTH = 64  # levels of objects and arrays in the schema's JSON

_MAX_EXACT = 2**53 - 1  # llguidance holds numbers as doubles
_LOWER_BOUNDS, _UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_COUNTS = "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"
_MAX_COUNT = 2**20  # no reply is this long
_UNSUPPORTED = {
    *("not", "if", "uniqueItems", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
}
_DECIMAL_PATTERN = "^(?!^[-+.]*$)"  # how pydantic's pattern for a Decimal in a string starts


def enforceable(schema: object) -> dict[str, Any]:
    """Return the schema without annotations, and with the target of every `$ref` in its `$defs`."""
    _check_depth(schema)
    rewriter = _Rewriter(schema)
    root = rewriter.rewrite(schema, "#")
    if root == {} and isinstance(schema, dict) and (wrapper := schema.keys() & {"schema", "json_schema"}):
        _refuse("#", f"is wrapped in another object; give the value of its {min(wrapper)!r}")
    definitions = dict(rewriter.definitions())
    assume_types(whole := {"allOf": [root], "$defs": definitions})
    check_finite(root, definitions)
    close_objects(whole)
    return whole


class _Rewriter:
    def __init__(self, document: object) -> None:
        self._document = document
        self._names: dict[tuple[str, str | None], str] = {}
        self._pending: list[tuple[str, str | None]] = []

    def definitions(self) -> Iterator[tuple[str, Schema]]:
        """Rewrite the targets of the references that were met so far, and of those that they lead to."""
        while self._pending:
            reference, tag = key = self._pending.pop()
            yield self._names[key], self.rewrite(_requiring(self._resolve(reference, "#"), tag), reference)

    def rewrite(self, schema: Any, path: str) -> Schema:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            _refuse(path, "is not an object")
        if schema.get("not") in ({}, True):  # zod writes an absent value like this
            return False
        schema = self._without_trivial_keywords(schema, path)
        rewritten: dict[str, Any] = {}
        for keyword, value in schema.items():
            try:
                rewritten |= self._keyword(keyword, value, schema, path)
            except (TypeError, AttributeError):
                _refuse(path, f"has a value of the wrong type for {keyword!r}")
        if "format" in schema:
            rewritten["allOf"] = [*rewritten.get("allOf", []), _format(schema["format"], path)]
        return rewritten

    def _keyword(self, keyword: str, value: Any, schema: dict[str, Any], path: str) -> dict[str, Any]:
        """Return what a keyword becomes. An unknown one is an annotation, as the specification says."""
        inside = f"{path}/{keyword}"
        match keyword:
            case "required" if not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
                _refuse(path, "has a bad 'required', which must be a list of strings")
            case "type" | "required" | "pattern" | "multipleOf":
                return {keyword: value}
            case "const" | "enum":
                if any(isinstance(it, int | float) and abs(it) > _MAX_EXACT for it, _ in _values(value)):
                    _refuse(path, f"has a number beyond 2^53 in {keyword!r}")
                return {keyword: value}
            case "$ref":
                return self._reference(value, path)
            case "$id" if path != "#" and any(isinstance(it, dict) and "$ref" in it for it, _ in _values(schema)):
                _refuse(path, "has an '$id' that changes the meaning of a '$ref' inside it; remove the '$id'")
            case "properties" | "patternProperties":
                return {keyword: {name: self.rewrite(it, f"{inside}/{name}") for name, it in value.items()}}
            case "items" if isinstance(value, list):  # a tuple, as drafts before 2020 write it
                if "prefixItems" in schema:
                    _refuse(path, "has both 'prefixItems' and a list of 'items'")
                rest = self.rewrite(schema.get("additionalItems", True), f"{path}/additionalItems")
                return {"prefixItems": self._each(value, inside), "items": rest}
            case "items" | "additionalProperties":
                return {keyword: self.rewrite(value, inside)}
            case "prefixItems" | "allOf":
                return {keyword: self._each(value, inside)}
            case "anyOf":
                return {keyword: self._each([False if _is_decimal_string(it) else it for it in value], inside)}
            case "oneOf":
                return {keyword: self._one_of(value, inside)}
            case _ if keyword in _LOWER_BOUNDS + _UPPER_BOUNDS:
                return {keyword: _bound(keyword, value, path)}
            case _ if keyword in _COUNTS:
                return {keyword: _count(keyword, value, schema, path)}
            case _ if keyword in _UNSUPPORTED:
                _refuse(path, f"uses {keyword!r}, which isn't supported")
        return {}

    def _each(self, schemas: object, path: str) -> list[Schema]:
        if not isinstance(schemas, list):
            raise TypeError
        return [self.rewrite(schema, f"{path}/{index}") for index, schema in enumerate(schemas)]

    def _one_of(self, branches: list[Any], path: str) -> list[Schema]:
        """Rewrite the branches of a `oneOf`, which llguidance takes only if it can see that they don't overlap.

        It can't for pydantic's tagged unions, whose branches are references with an optional tag. With the tag
        required, a value matches only one of them, so they become one `anyOf`.
        """
        if (tag := self._tag(branches, path)) is None:
            return self._each(branches, path)
        tagged = [
            self._reference(it["$ref"], path, tag) if set(it) == {"$ref"} else self.rewrite(_requiring(it, tag), path)
            for it in branches
        ]
        return [{"anyOf": tagged}]

    def _tag(self, branches: list[Any], path: str) -> str | None:
        """Return a property whose string value tells the branches apart, or None."""
        objects = [self._followed(branch, path) for branch in branches]
        if not objects or not all(isinstance(it, dict) and it.get("type") == "object" for it in objects):
            return None
        for name in objects[0].get("properties", {}):
            seen: set[str] = set()
            for each in objects:
                strings = self._strings(each.get("properties", {}).get(name), path)
                if not strings or not seen.isdisjoint(strings):
                    break
                seen.update(strings)
            else:
                return str(name)
        return None

    def _without_trivial_keywords(self, schema: dict[str, Any], path: str) -> dict[str, Any]:
        """Remove the uses of unsupported keywords that restrict nothing, or that other keywords can express."""
        schema = dict(schema)
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        if schema.get("propertyNames") in ({}, True, {"type": "string"}):
            del schema["propertyNames"]
        keys = schema.get("propertyNames")  # pydantic writes an enum here for a dict that has one for its keys
        names = self._strings(keys, path)
        is_enum = names and all(_has_one_rule(it) for it in (keys, self._followed(keys, path)))
        if is_enum and not schema.keys() & {"properties", "patternProperties"}:
            del schema["propertyNames"]
            schema["properties"] = dict.fromkeys(names, schema.get("additionalProperties", True))
            schema["additionalProperties"] = False
        return schema

    def _strings(self, schema: Any, path: str) -> list[str]:
        """Return the strings that a schema lists as its values, if it lists only strings."""
        schema = self._followed(schema, path)
        if not isinstance(schema, dict):
            return []
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        return values if isinstance(values, list) and all(isinstance(it, str) for it in values) else []

    def _followed(self, schema: Any, path: str) -> Any:
        is_reference = isinstance(schema, dict) and "$ref" in schema
        return self._resolve(schema["$ref"], path) if is_reference else schema

    def _reference(self, reference: str, path: str, tag: str | None = None) -> dict[str, Any]:
        """Return a reference to the rewritten target, in which the property `tag` is required."""
        self._resolve(reference, path)
        if (key := (reference, tag)) not in self._names:
            self._names[key] = str(len(self._names))
            self._pending.append(key)
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _resolve(self, reference: object, path: str) -> Any:
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            _refuse(path, f"refers to {reference!r:.80}, but a '$ref' must point into the schema, as '#/$defs/A' does")
        target: Any = self._document
        try:
            for part in unquote(reference).split("/")[1:]:
                target = target[int(part) if isinstance(target, list) else part.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            _refuse(path, f"refers to {reference!r:.80}, which it doesn't define")
        return target


def _refuse(path: str, problem: str) -> NoReturn:
    place = "" if path == "#" else f" at {path!r:.200}"
    raise ConstraintError(f"the JSON schema{place} {problem}") from None


def _requiring(schema: Any, name: str | None) -> Any:
    if name is None or not isinstance(required := schema.get("required", []), list):
        return schema
    return schema | {"type": "object", "required": [*required, name]}


def _has_one_rule(schema: Any) -> bool:
    return len(schema.keys() - {"title", "description", "type"}) == 1 and schema.get("type") in (None, "string")


def _is_decimal_string(schema: object) -> bool:
    """Spot the branch of a Decimal that needs a lookahead. The other branch is a number, which serves as well."""
    return isinstance(schema, dict) and str(schema.get("pattern")).startswith(_DECIMAL_PATTERN)


def _format(name: object, path: str) -> Schema:
    if not isinstance(name, str) or name in UNSUPPORTED_FORMATS:
        _refuse(path, f"has the format {name!r:.80}, which isn't supported")
    return FORMATS.get(name, True)


def _bound(keyword: str, value: float, path: str) -> float:
    """Tighten a bound that a double can't hold exactly, such as the largest 64-bit integer."""
    if abs(value) <= _MAX_EXACT:
        return value
    if (value > 0) == (keyword in _LOWER_BOUNDS):
        _refuse(path, f"has a number beyond 2^53 in {keyword!r}")
    return _MAX_EXACT if value > 0 else -_MAX_EXACT


def _count(keyword: str, value: float, schema: dict[str, Any], path: str) -> float:
    if keyword == "minProperties" and value > len(set(schema.get("required", []))) + 1:
        # A grammar can't keep a model from repeating a key, and a parser counts it once.
        _refuse(path, "has a 'minProperties' that exceeds its required properties by more than 1")
    if keyword.startswith("min") and value > _MAX_COUNT:
        _refuse(path, f"has a {keyword!r} above the limit of {_MAX_COUNT:,}")
    return min(int(value) if isinstance(value, float) and value.is_integer() else value, _MAX_COUNT)  # 3.0 is 3


def _values(document: object) -> Iterator[tuple[Any, int]]:
    """Yield every value in a JSON document with its depth, level by level."""
    level = [document]
    for depth in count():
        if not level:
            return
        yield from ((value, depth) for value in level)
        containers = (it.values() if isinstance(it, dict) else it for it in level if isinstance(it, dict | list))
        level = [value for container in containers for value in container]


def _check_depth(schema: object) -> None:
    if any(depth > MAX_DEPTH for _, depth in _values(schema)):
        _refuse("#", f"is nested more than {MAX_DEPTH} levels deep")
