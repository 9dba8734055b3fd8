"""Makes sure that a reply to a schema can end, and that it is likely to. The schema comes from `schemas.py`."""

from collections.abc import Iterator
from typing import Any

from kogtune.engine.errors import ConstraintError

Schema = dict[str, Any] | bool

_CONTAINER_KEYWORDS = {"properties", "additionalProperties", "required", "minProperties", "items", "prefixItems"}
_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}
_SCALARS = "string", "integer", "number", "boolean", "null"


def assume_types(schema: Schema) -> None:
    """Take a schema with `properties` or `items` and no `type` for an object or array, or a model answers in a string.

    A schema with a choice in a `oneOf` is left as it is, because narrowed branches could hide that they overlap.
    """
    subschemas = list(_subschemas(schema))
    if any(len(each.get("oneOf", [])) > 1 for each in subschemas):
        return
    for each in subschemas:
        kinds = {kind for keyword, kind in _IMPLIED_TYPES.items() if keyword in each}
        if len(kinds) == 1 and not each.keys() & {"type", "const", "enum"}:
            each["type"] = kinds.pop()


def close_objects(schema: Schema) -> None:
    """Allow only the listed properties in an object that says nothing of others, or a weak model keeps adding keys.

    A schema that merges several descriptions of one value stays open, because each could then forbid the others' keys.
    """
    subschemas = list(_subschemas(schema))
    if any(map(_merges, subschemas)):
        return
    for each in subschemas:
        listed, required = each.get("properties"), each.get("required", [])
        if listed and "minProperties" not in each and all(name in listed for name in required):
            each.setdefault("additionalProperties", False)


def _subschemas(schema: Schema) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
        inner = [schema.get("items", True), schema.get("additionalProperties", True)]
        inner += (it for key in ("allOf", "anyOf", "oneOf", "prefixItems") for it in schema.get(key, []))
        inner += (it for key in ("properties", "patternProperties", "$defs") for it in schema.get(key, {}).values())
        for each in inner:
            yield from _subschemas(each)


def _merges(schema: dict[str, Any]) -> bool:
    parts = len(schema.keys() & {"$ref", "anyOf", "const", "enum", "patternProperties"})
    parts += len(schema.get("allOf", [])) + len(schema.get("oneOf", [])) + bool(schema.keys() & _CONTAINER_KEYWORDS)
    return parts > 1 and schema.get("type") not in _SCALARS


def check_finite(root: Schema, definitions: dict[str, Schema]) -> None:
    """Refuse a schema whose every value would have to contain another, because no reply to it could end."""
    finite: set[str] = set()
    blocked: dict[str, list[str]] = {}  # for a definition, those to try again once it is known to be finite
    pending = list(definitions)

    def is_finite(schema: Any, name: str) -> bool:
        if not isinstance(schema, dict):
            return True
        if "$ref" in schema and (target := schema["$ref"].removeprefix("#/$defs/")) not in finite:
            blocked.setdefault(target, []).append(name)
            return False
        unions = (schema[keyword] for keyword in ("anyOf", "oneOf") if schema.get(keyword))
        return all(is_finite(it, name) for it in _needed(schema)) and all(
            any(is_finite(it, name) for it in union) for union in unions
        )

    while pending:
        if (name := pending.pop()) not in finite and is_finite(definitions[name], name):
            finite.add(name)
            pending += dict.fromkeys(blocked.pop(name, []))
    if not is_finite(root, ""):
        raise ConstraintError("the JSON schema requires itself without end; make the recursive property optional")


def _needed(schema: dict[str, Any]) -> Iterator[Schema]:
    """Yield the subschemas that every value of this one must match, in whole or in part."""
    yield from schema.get("allOf", [])
    if schema.get("type") == "object":
        yield from (schema.get("properties", {}).get(name, True) for name in schema.get("required", []))
    if schema.get("type") == "array" and schema.get("minItems"):
        yield (schema.get("prefixItems") or [schema.get("items", True)])[0]
