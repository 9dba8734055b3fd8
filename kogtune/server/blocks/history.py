"""Builds a chat template's messages. Each block becomes a small message of its own, and `merged` joins them."""

import base64
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from kogtune.server.errors import ApiError
from kogtune.server.template_inputs import parsed_arguments

Message = dict[str, Any]

_PACKED = "kogtune:"


def text_message(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def thought_message(text: str) -> Message:
    return {"role": "assistant", "reasoning_content": text}


def call_message(call_id: str, name: str, arguments: object) -> Message:
    function = {"name": name, "arguments": parsed_arguments(arguments)}
    return {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]}


def result_message(call_id: str, text: str) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def merged(messages: Iterable[Message], field: str) -> list[Message]:
    """Join the messages of each turn. `field` is what an error calls them.

    Many templates take a system message only at the start, and moving a later one there would change the prefix that
    is cached. So a later one stays in its place, as more text of the user or of the tool.
    """
    turns: list[list[Message]] = []
    call_ids: set[str] = set()
    for message in messages:
        role, last_role = message["role"], turns[-1][0]["role"] if turns else None
        call_ids.update(call["id"] for call in message.get("tool_calls", ()))
        if role == "tool" and (call_id := message["tool_call_id"]) not in call_ids:
            raise ApiError(400, f"{field}: there is a result for {call_id[:100]!r}, but no such call before it", field)
        if (role == last_role and role != "tool") or (role == "system" and last_role in ("user", "tool")):
            turns[-1].append(message)
        else:
            turns.append([message | {"role": "user"} if role == "system" and turns else message])
    return list(map(_joined, turns))


def pack_thoughts(text: str) -> str:
    """Return thoughts as the opaque string that clients send back. It is encoded, not encrypted."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_thoughts(packed: str | None) -> str:
    """Return what `pack_thoughts` was given, or "" for a string from another provider."""
    if packed and packed.startswith(_PACKED):
        with suppress(ValueError):
            return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    return ""


def _joined(turn: list[Message]) -> Message:
    """Leave out empty fields other than `content`, since templates test whether a key is present."""

    def texts(key: str) -> str:
        return "\n".join(message[key] for message in turn if message.get(key))

    calls = [call for message in turn for call in message.get("tool_calls", ())]
    fields = turn[0] | {"reasoning_content": texts("reasoning_content"), "tool_calls": calls}
    return {key: value for key, value in fields.items() if value} | {"content": texts("content")}
