"""Reads Gemma 4's values, and writes them as JSON.

They differ from JSON in two ways: keys are bare, and a string is raw text between two `<|"|>`. JSON's own strings are
read too, as keys and as values, so that a grammar can ask for JSON wherever raw text can't be held to a schema.
"""

import json
import math

from kogtune.server.nesting import MAX_DEPTH
from kogtune.server.tools import json_calls
from kogtune.server.tools.json_calls import Write
from kogtune.server.tools.raw_values import WORDS
from kogtune.server.tools.reader import MismatchError, Parsing, Reader

QUOTE = '<|"|>'
NOT_BARE = '{}[],"<\n'  # a key or a name that has one of these must be quoted

_NUMBER_CHARACTERS = frozenset("0123456789+-.eE")


def read_label(text: Reader, ending: str) -> Parsing[str]:
    """Read a key or a tool's name, and the character that ends it."""
    if (yield from text.skip_space()) in ('"', "<"):
        pieces: list[str] = []
        yield from _read_string(text, pieces.append)
        label: str = json_calls.decode("".join(pieces))
    elif not (label := (yield from text.take_while(lambda character: character not in NOT_BARE + ending)).rstrip()):
        raise MismatchError
    yield from text.expect(ending)
    return label


def read_members(text: Reader, write: Write, depth: int = 1, is_list: bool = False) -> Parsing[None]:
    """Read the rest of an object or a list. Its closing bracket is read, but isn't passed to `write`."""
    if depth > MAX_DEPTH:
        raise MismatchError
    separator = ""
    while not (yield from text.accept("]" if is_list else "}")):
        if separator:
            yield from text.expect(",")
        if is_list:
            write(separator)
        else:
            key = yield from read_label(text, ":")
            write(f'{separator}"{json_calls.escaped(key)}": ')
        yield from _read_value(text, write, depth)
        separator = ", "


def _read_value(text: Reader, write: Write, depth: int) -> Parsing[None]:
    opening = yield from text.skip_space()
    if opening in ('"', "<"):
        yield from _read_string(text, write)
    elif opening in ("{", "["):
        write((yield from text.take()))
        yield from read_members(text, write, depth + 1, is_list=opening == "[")
        write("]" if opening == "[" else "}")
    elif word := (yield from text.take_while(str.isalpha)):
        if word not in WORDS:  # older templates print null as Python does, so models write `None` too
            raise MismatchError
        write(json.dumps(WORDS[word]))
    else:
        json_calls.decode(number := (yield from text.take_while(_NUMBER_CHARACTERS.__contains__, math.inf)))
        write(number)


def _read_string(text: Reader, write: Write) -> Parsing[None]:
    if (yield from text.peek()) == '"':
        yield from json_calls.read_value(text, write)
        return
    yield from text.expect(QUOTE)
    write('"')
    text.is_in_value = True
    while not (yield from text.accept(QUOTE, skips_space=False)):
        write(json_calls.escaped((yield from text.take())))
    text.is_in_value = False
    write('"')
