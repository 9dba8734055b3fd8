"""Parses JSON with a depth limit, because deeper values would overflow the stack in the code that handles them."""

import json
from typing import Any

MAX_DEPTH = 128
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"


def load_json(content: str | bytes) -> Any:
    """Parse JSON, or raise ValueError if it is invalid or too deep. Bytes may have a BOM, or be UTF-16."""
    try:
        level = [value := json.loads(content)]
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    data = content.encode(errors="ignore") if isinstance(content, str) else content
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:  # spares a walk over a long list of token ids
        return value
    for _ in range(MAX_DEPTH + 1):
        if not (containers := [each for each in level if isinstance(each, (dict, list))]):
            return value
        level = [inner for each in containers for inner in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(_TOO_DEEP)
