"""The format of Qwen3-Coder and Qwen3.5, with a newline between each part and the next:

<tool_call><function=NAME><parameter=KEY>VALUE</parameter>...</function></tool_call>
"""

import json

from kogtune.server.tools import json_calls
from kogtune.server.tools.format import Message, ToolFormat
from kogtune.server.tools.parser import CallParser
from kogtune.server.tools.raw_values import ValueType
from kogtune.server.tools.reader import LONGEST_RUN, MismatchError, Parsing, Reader
from kogtune.server.tools.schemas import parameters_of, property_of

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"


class QwenXml(ToolFormat):
    markers = _OPEN, _CLOSE, _FUNCTION, _END_FUNCTION, _PARAMETER, _END_PARAMETER
    rereads_broken_calls = False

    def is_used_by(self, template: str) -> bool:
        return all(tag in template for tag in (_OPEN, _FUNCTION, _PARAMETER))

    def read_calls(self, reply: CallParser) -> Parsing[None]:
        text = reply.text
        is_wrapped = yield from text.accept(_OPEN)  # Qwen3-Coder sometimes leaves this tag out
        yield from text.expect(_FUNCTION)
        tool = reply.tools.get(name := (yield from _read_name(text)))
        if not tool and not is_wrapped:
            raise MismatchError
        reply.start_call(name)
        root, separator = parameters_of(tool) if tool else {}, ""
        while (yield from text.accept(_PARAMETER)):
            key = yield from _read_name(text)
            reply.write(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            yield from _read_value(reply, ValueType.of(property_of(root, key), root))
            separator = ", "
        yield from text.expect(_END_FUNCTION)
        yield from text.expect_or_end(_CLOSE) if is_wrapped else text.accept(_CLOSE)

    def arranged(self, messages: list[Message]) -> list[Message]:
        """Make a parameter of any arguments that aren't an object, because the templates loop over their items."""
        return [
            message | {"tool_calls": list(map(_with_object, message["tool_calls"]))}
            if message.get("tool_calls")
            else message
            for message in messages
        ]


def _with_object(call: Message) -> Message:
    if isinstance(arguments := call["function"].get("arguments", {}), dict):
        return call
    return call | {"function": call["function"] | {"arguments": {"arguments": arguments}}}


def _read_name(text: Reader) -> Parsing[str]:
    name = yield from text.take_while(lambda character: character not in ">\n")
    if (yield from text.take()) != ">" or not name:
        raise MismatchError
    return name


def _read_value(reply: CallParser, value_type: ValueType) -> Parsing[None]:
    """Read a value and its closing tag. A string, or JSON that can't be a string, streams as it is written."""
    text = reply.text
    yield from text.accept("\n", skips_space=False)
    if not value_type.allows("string") and (yield from _starts_json(text)):
        yield from json_calls.read_value(text, reply.write)
        return (yield from text.expect(_END_PARAMETER))
    start = text.at
    if not value_type.is_raw:
        yield from _skip_json(text)
    held, is_streaming = list(text.since(start)), False
    text.is_in_value = True
    while not (yield from _accept_value_end(text)):
        character = yield from text.take()
        if is_streaming:
            reply.write(_escaped(character))
            continue
        held.append(character)
        if is_streaming := len(held) <= LONGEST_RUN and value_type.is_string("".join(held)):
            reply.write('"' + _escaped("".join(held)))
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
        if (yield from text.peek()) in ('"', "[", "{"):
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
    if (yield from text.accept(_END_PARAMETER, skips_space=False)):
        end = text.at
        if (yield from text.accept(_PARAMETER)) or (yield from text.accept(_END_FUNCTION)):
            text.at = end
            return True
    text.at = start
    return False


def _escaped(text: str) -> str:
    return json.encoder.encode_basestring(text)[1:-1]
