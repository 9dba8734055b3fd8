"""Reads a tool's JSON schema. It is a client's text, so any part of it may be malformed."""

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
_ANNOTATIONS = frozenset(
    ("title", "description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly", "discriminator")
) | {"$schema", "$id", "$comment", "$defs", "definitions"}
_SCOPES = "$defs", "definitions", "$id", "$schema"
_MOST_STEPS = 256  # references can form a cycle, or multiply a schema's size


def parameters_of(tool: Tool) -> Schema:
    """Return the schema of the tool's arguments. A tool without one takes none."""
    if not isinstance(schema := tool["function"].get("parameters"), dict):
        return {"type": "object", "properties": {}, "additionalProperties": False}
    return schema | {"type": "object"}


def property_of(root: Schema, key: str) -> object:
    """Return the schema of one argument, which allows anything if `root` doesn't describe it."""
    objects = [each for each in alternatives(root, root)[0] if isinstance(each.get("properties"), dict)]
    if described := [each["properties"][key] for each in objects if key in each["properties"]]:
        return {"anyOf": described}
    return root.get("additionalProperties") or True


def keywords(schema: Schema) -> set[str]:
    """Return the keywords that limit which values are valid."""
    return {key for key in schema if key not in _ANNOTATIONS and not key.startswith("x-")}


def resolve(reference: object, root: Schema) -> Any:
    """Return the part of `root` that a `$ref` points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def alternatives(schema: object, root: Schema) -> tuple[list[Schema], bool]:
    """Flatten a schema into a union of schemas with one `type` each, and say whether that union is exact.

    An inexact one still tells which types a value may have.
    """
    found: list[Schema] = []
    pending, is_exact = [schema], True
    for _ in range(_MOST_STEPS):
        if not pending:
            return found, is_exact
        if not isinstance(each := pending.pop(), dict):
            each, is_exact = {}, is_exact and each is True
        rest = {key: each[key] for key in keywords(each) - {"nullable"}}
        if each.get("nullable") is True:
            found.append({"type": "null"})
        if not (key := next((key for key in ("$ref", "anyOf", "oneOf", "allOf") if key in rest), None)):
            found += _by_type(rest)
            continue
        inner = [resolve(rest.pop(key), root)] if key == "$ref" else rest.pop(key)
        inner = inner if isinstance(inner, list) else [None]
        if key == "allOf" and len(inner) > 1:  # any one of them gives the type
            inner, is_exact = [next((it for it in inner if isinstance(it, dict) and "type" in it), inner[0])], False
        is_exact &= key != "oneOf" and not rest
        pending += [rest | it if isinstance(it, dict) else it for it in reversed(inner[:_MOST_STEPS])]
    return _by_type({}), False


def standalone(schema: object, root: Schema) -> Schema:
    """Return a part of `root` as a schema of its own, with copies of whatever it refers to."""
    names: dict[str, str] = {}
    pending: list[str] = []

    def relocated(node: Any) -> Any:
        if isinstance(node, list):
            return [relocated(each) for each in node]
        if not isinstance(node, dict):
            return node
        copy = {
            key: each if key in ("const", "enum") and "type" in node else relocated(each) for key, each in node.items()
        }
        if resolve(reference := node.get("$ref"), root) is not None:
            if reference not in names:
                names[reference] = f"d{len(names)}"
                pending.append(reference)
            copy["$ref"] = f"#/$defs/{names[reference]}"
        return copy

    def without_definitions(node: Any) -> Any:
        return {key: node[key] for key in node if key not in _SCOPES} if isinstance(node, dict) else node

    result = relocated(without_definitions(schema if isinstance(schema, dict) else {"allOf": [schema]}))
    definitions = {names[each]: relocated(without_definitions(resolve(each, root))) for each in pending}  # it grows
    return dict(result, **({"$defs": definitions} if definitions else {}))


def _by_type(schema: Schema) -> list[Schema]:
    named = schema.get("type")
    kinds = [kind for kind in JSON_TYPES if kind in (named if isinstance(named, list) else [named])] or JSON_TYPES
    if not isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return [schema | {"type": kind} for kind in kinds]
    rest = {key: value for key, value in schema.items() if key != "const"}
    typed = {kind: [value for value in values if type(value) in JSON_TYPES[kind]] for kind in kinds}
    return [rest | {"type": kind, "enum": listed} for kind, listed in typed.items() if listed]
