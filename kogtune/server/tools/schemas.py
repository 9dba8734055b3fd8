"""Reads a tool's JSON schema. It is a client's text, so any part of it may be malformed."""

import json
from typing import Any
from urllib.parse import unquote

from kogtune.server.tools.choice import Tool

Schema = dict[str, Any]

JSON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
_COMBINERS = "$ref", "anyOf", "oneOf", "allOf"
# The keywords that limit which values are valid. Any other is an annotation.
_ASSERTIONS = {
    *_COMBINERS,
    *("type", "enum", "const", "not", "if", "$dynamicRef", "$recursiveRef"),
    *("pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    *("properties", "required", "additionalProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
    *("minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
}


def is_strict_tool(tool: Tool) -> bool:
    return bool(tool["function"].get("strict"))


def parameters_of(tool: Tool) -> Schema:
    """Return the schema of the tool's arguments. A tool without one, or with an empty one, takes none."""
    if not isinstance(schema := tool["function"].get("parameters"), dict) or not schema:
        return {"type": "object", "additionalProperties": False}
    return schema | {"type": "object"}


def closed(schema: Schema) -> Schema:
    """Allow only the listed properties, if the schema says nothing of others. A weak model would invent some."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return schema
    is_simple = _ASSERTIONS.intersection(schema) <= {"type", "properties", "required"}
    are_listed = all(isinstance(key, str) and key in properties for key in required)
    return schema | {"additionalProperties": False} if is_simple and are_listed else schema


def property_of(root: Schema, key: str) -> object:
    """Return the schema of one argument, which allows anything if `root` doesn't describe it."""
    if isinstance(own := root.get("properties"), dict) and key in own:
        return own[key]
    objects, _ = alternatives(root, root)
    listed = [
        it["properties"][key] for it in objects if isinstance(it.get("properties"), dict) and key in it["properties"]
    ]
    return {"anyOf": listed or [it.get("additionalProperties") or True for it in objects] or [True]}


def standalone(part: object, root: Schema) -> Schema:
    """Return a part of an `enforceable` schema as a schema of its own, with the root's `$defs` if it refers to them."""
    return {"allOf": [part]} | ({"$defs": root["$defs"]} if '"$ref"' in json.dumps(part) else {})


def alternatives(schema: object, root: Schema) -> tuple[list[Schema], bool]:
    """Flatten a schema into a union of schemas with one `type` each, and say whether that union is exact.

    An inexact one still tells which types a value may have. Each reference is followed only once.
    """
    found: list[Schema] = []
    pending, followed, is_exact = [schema], set[int](), True
    while pending:
        if not isinstance(each := pending.pop(), dict):
            is_exact &= each is True
            each = {}
        if each.get("nullable") is True:
            found.append({"type": "null"})
        rest = {key: each[key] for key in _ASSERTIONS if key in each}
        if not (combiner := next((key for key in _COMBINERS if key in rest), None)):
            found += _by_type(rest)
            is_exact &= "enum" not in rest or (isinstance(rest["enum"], list) and "const" not in rest)
            continue
        branches = rest.pop(combiner)
        if combiner == "$ref":
            branches = [] if id(target := _resolve(branches, root)) in followed else [target]
            followed.add(id(target))
        elif not isinstance(branches, list):
            branches = [None]
        elif combiner == "allOf" and len(branches) > 1:  # any one of them gives the type
            branches, is_exact = [max(branches, key=_has_type)], False
        outer = {"type": rest.pop("type")} if "type" in rest else {}
        for branch in reversed(branches):
            pending.append(merged := outer | branch if isinstance(branch, dict) else outer or branch)
            is_exact &= not outer or (isinstance(branch, dict) and outer | merged == merged | outer)
        is_exact &= combiner != "oneOf" and not rest
    return (found, is_exact) if found else (_by_type({}), False)


def _has_type(schema: object) -> bool:
    return isinstance(schema, dict) and not schema.keys().isdisjoint(("type", "enum", "const", *_COMBINERS))


def _resolve(reference: object, root: Schema) -> object:
    """Return the part of `root` that a `$ref` points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target


def _by_type(schema: Schema) -> list[Schema]:
    named = schema.get("type")
    kinds = [kind for kind in JSON_TYPES if kind in (named if isinstance(named, list) else [named])] or list(JSON_TYPES)
    if not isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return [schema | {"type": kind} for kind in kinds]
    rest = {key: value for key, value in schema.items() if key != "const"}
    typed = {kind: [value for value in values if type(value) in JSON_TYPES[kind]] for kind in kinds}
    return [rest | {"type": kind, "enum": listed} for kind, listed in typed.items() if listed]
