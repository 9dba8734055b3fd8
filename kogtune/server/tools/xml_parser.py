"""Reads `<parameter=KEY>VALUE</parameter>` elements as a call's JSON arguments."""

import json

from kogtune.server.tools import json_calls
from kogtune.server.tools.choice import Tool
from kogtune.server.tools.parser import CallParser
from kogtune.server.tools.raw_values import ValueType
from kogtune.server.tools.reader import LONGEST_RUN, MismatchError, Parsing, Reader
from kogtune.server.tools.schemas import is_strict_tool, parameters_of, property_of

PARAMETER, END_PARAMETER, END_FUNCTION = "<parameter=", "</parameter>", "</function>"
_JSON_OPENINGS = '"', "[", "{"


def read_parameters(reply: CallParser, tool: Tool | None) -> Parsing[None]:
    """Read the open call's parameters, and the tag that ends its function."""
    schema, is_strict = (parameters_of(tool), is_strict_tool(tool)) if tool else ({}, False)
    separator = ""
    while (yield from reply.text.accept(PARAMETER)):
        key = yield from read_name(reply.text)
        reply.write(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
        yield from _read_value(reply, ValueType.of(property_of(schema, key), schema), is_strict)
        separator = ", "
    yield from reply.text.expect(END_FUNCTION)


def read_name(text: Reader) -> Parsing[str]:
    name = yield from text.take_while(lambda character: character not in ">\n")
    if (yield from text.take()) != ">" or not name:
        raise MismatchError
    return name


def _read_value(reply: CallParser, value_type: ValueType, is_strict: bool) -> Parsing[None]:
    """Read a value and its closing tag. A string, or JSON that can't be a string, streams as it is written."""
    text = reply.text
    yield from text.accept("\n", skips_space=False)
    is_sure_json = is_strict and not value_type.is_raw and (yield from text.peek()) in _JSON_OPENINGS  # by the grammar
    if is_sure_json or (not value_type.allows("string") and (yield from _starts_json(text))):
        yield from json_calls.read_value(text, reply.write)
        return (yield from text.expect(END_PARAMETER))
    start = text.at
    if not value_type.is_raw:
        yield from _skip_json(text)
    held, is_streaming = list(text.since(start)), False
    text.is_in_value = True
    while not (yield from _accept_value_end(text)):
        character = yield from text.take()
        if is_streaming:
            reply.write(json_calls.escaped(character))
            continue
        held.append(character)
        if is_streaming := len(held) <= LONGEST_RUN and value_type.is_string("".join(held)):
            reply.write('"' + json_calls.escaped("".join(held)))
    text.is_in_value = False
    reply.write('"' if is_streaming else value_type.to_json("".join(held)))


def _starts_json(text: Reader) -> Parsing[bool]:
    """Look ahead for brackets and then a double quote, which tell JSON from a list that Python printed."""
    start = text.at
    brackets = yield from text.take_while("[{ \n".__contains__)
    is_json = brackets.startswith(("[", "{")) and (yield from text.peek()) == '"'
    text.at = start
    return is_json


def _skip_json(text: Reader) -> Parsing[None]:
    """Move past any JSON at the cursor, since its strings may hold closing tags."""
    start = text.at
    try:
        if (yield from text.peek()) in _JSON_OPENINGS:
            yield from json_calls.read_value(text, _refuse_newline_in_string)
    except MismatchError:
        text.at = start


def _refuse_newline_in_string(piece: str) -> None:
    """Keep an unclosed quote from running on into the next parameter."""
    if piece == r"\n":  # a raw newline comes escaped, in one piece
        raise MismatchError


def _accept_value_end(text: Reader) -> Parsing[bool]:
    """Read the tag that ends a value, and one newline before it. Unless a tag follows, it is part of the value."""
    start = text.at
    if (yield from text.peek()) not in ("\n", "<"):
        return False
    yield from text.accept("\n", skips_space=False)
    if (yield from text.accept(END_PARAMETER, skips_space=False)):
        end = text.at
        if (yield from text.accept(PARAMETER)) or (yield from text.accept(END_FUNCTION)):
            text.at = end
            return True
    text.at = start
    return False
