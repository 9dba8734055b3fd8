"""Reads JSON from a reply, and the calls that are written in it, streaming their arguments."""

import json
import math
import string
from collections.abc import Callable, Container
from typing import Any

from kogtune.server.nesting import MAX_DEPTH
from kogtune.server.tools.parser import CallParser
from kogtune.server.tools.reader import SPACE, MismatchError, Parsing, Reader

_BETWEEN_STRINGS = frozenset(SPACE + string.digits + ":,+-.E" + "true" + "false" + "null")
_CONTROL_ESCAPES = {chr(code): json.dumps(chr(code))[1:-1] for code in range(0x20)}
_ARGUMENT_KEYS = "arguments", "parameters"
_DECODER = json.JSONDecoder(strict=False)  # models put raw newlines in strings, which we escape as we pass them on

Write = Callable[[str], object]


def read_calls(reply: CallParser, names: Container[str] | None = None) -> Parsing[None]:
    """Read one `{"name": ..., "arguments": {...}}` or a list of them, and leave the last call open.

    If `names` is given, a call must have one of them.
    """
    text = reply.text
    is_list = yield from text.accept("[")
    yield from _read_call(reply, names)
    while is_list and (yield from text.skip_space(math.inf)) == ",":
        text.at += 1
        reply.end_call()
        yield from _read_call(reply, names)
    if is_list:
        yield from text.expect("]")


def read_arguments(reply: CallParser) -> Parsing[str]:
    """Read a JSON object as the open call's arguments, and return what was written for it."""
    text, written = reply.text, list[str]()

    def write(piece: str) -> None:
        written.append(piece)
        reply.write(piece)

    yield from text.expect("{")
    start = text.at - 1
    yield from _read_to_closing(text, write)
    decode(text.since(start))
    return "".join(written)


def read_value(text: Reader, write: Write = lambda _: None) -> Parsing[Any]:
    """Read the JSON string, list or object at the cursor, passing its text to `write`, and return it."""
    start = text.at
    write(opening := (yield from text.take()))
    if opening == '"':
        yield from _read_string(text, write)
    else:
        write((yield from _read_to_closing(text, write)))
    return decode(text.since(start))


def decode(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError):
        raise MismatchError from None


def escaped(text: str) -> str:
    """Return text as it is written between the quotes of a JSON string."""
    return json.encoder.encode_basestring(text)[1:-1]


def _read_call(reply: CallParser, names: Container[str] | None) -> Parsing[None]:
    """Read a call's object. Its arguments stream if they follow its name, as models write them."""
    text = reply.text
    yield from text.skip_space(math.inf)
    start = text.at
    yield from text.expect("{")
    key, is_value = None, False
    opened: str | None = None
    streamed = ""
    while (character := (yield from text.peek())) != "}":
        if character == "{" and key in _ARGUMENT_KEYS and opened is not None and not streamed.strip():
            streamed = yield from read_arguments(reply)
        elif character in ('"', "{", "["):
            value = yield from read_value(text)
            if not is_value:
                key = value
            elif key == "name" and opened is None and _is_name(value, names):
                reply.start_call(opened := value)
        elif (yield from text.take()) not in _BETWEEN_STRINGS:
            raise MismatchError
        elif character in ":,":
            is_value = character == ":"
    text.at += 1

    fields = decode(text.since(start))
    if not _is_name(name := fields.get("name"), names):
        raise MismatchError
    arguments = fields.get("arguments") or fields.get("parameters") or {}
    if name != opened or (streamed.strip() and decode(f"{{{streamed}}}") != arguments):  # a later key overrode them
        reply.start_call(name)
        streamed = ""
    if not streamed.strip():
        reply.write(_members(arguments))


def _is_name(value: object, names: Container[str] | None) -> bool:
    return isinstance(value, str) and (names is None or value in names)


def _members(arguments: object) -> str:
    """Return the JSON between the braces of `arguments`, which must be an object or the JSON text of one."""
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return json.dumps(arguments, ensure_ascii=False, allow_nan=False)[1:-1]
    except (ValueError, RecursionError):
        pass
    raise MismatchError


def _read_to_closing(text: Reader, write: Write) -> Parsing[str]:
    """Read the rest of a list or an object, and return its closing bracket, which isn't passed to `write`.

    It gives up at the first character that can't be JSON, so that plain text isn't held back.
    """
    depth = 1
    while depth <= MAX_DEPTH:
        character = yield from text.take()
        if not (depth := depth + (character in "{[") - (character in "}]")):
            return character
        if character not in _BETWEEN_STRINGS and character not in '{}[]"':
            break
        write(character)
        if character == '"':
            yield from _read_string(text, write)
    raise MismatchError


def _read_string(text: Reader, write: Write) -> Parsing[None]:
    """Read the rest of a string, with its closing quote."""
    text.is_in_value = True
    while (character := (yield from text.take())) != '"':
        write(_CONTROL_ESCAPES.get(character, character))
        if character == "\\":
            write((yield from text.take()))
    write('"')
    text.is_in_value = False
