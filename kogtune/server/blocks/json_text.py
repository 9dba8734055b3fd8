"""Writes JSON from values that may be JSON already, so that what a stream repeats is encoded only once."""

import json
from collections.abc import Iterable


class JsonText(str):
    """A value that is already encoded."""


def json_object(**fields: object) -> JsonText:
    """Encode an object. Only the fields themselves may be `JsonText`, not values nested in them."""
    pairs = (f'"{name}": {it if isinstance(it, JsonText) else json.dumps(it)}' for name, it in fields.items())
    return JsonText(f"{{{', '.join(pairs)}}}")


def json_array(items: Iterable[str]) -> JsonText:
    """Join items that are already encoded."""
    return JsonText(f"[{', '.join(items)}]")


def server_sent_event(kind: str, **fields: object) -> str:
    return f"event: {kind}\ndata: {json_object(type=kind, **fields)}\n\n"
