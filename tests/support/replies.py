"""Feeds a reply's text to the server's parsers, cut into tokens in any way."""

import json
import re
from itertools import pairwise
from typing import NamedTuple

from hypothesis import strategies as st

from kogtune.engine.text.detokenizer import Detokenizer
from kogtune.engine.text.fragments import Fragment
from kogtune.engine.text.tokenizer import ByteTokenizer
from kogtune.server.output import OutputParser
from kogtune.server.parts import Call, Text, fold
from kogtune.server.tools.choice import ToolChoice


class Called(NamedTuple):
    name: str
    arguments: dict


class Broken(NamedTuple):
    name: str


class Vocabulary(ByteTokenizer):
    """A tokenizer whose tokens are these runs of bytes."""

    def __init__(self, runs):
        self._runs = runs

    def token_bytes(self, token, is_first=False):
        return self._runs[token]


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def parser_of(tool_format, tools=None, stops=(), **choice):
    return OutputParser(stops, tool_format.parser(tools or [tool("f")], ToolChoice(**choice)))


def cut_anywhere(data, text):
    """Cut the text into tokens at arbitrary bytes, and return the pieces that a detokenizer yields."""
    raw = text.encode()
    cuts = sorted(data.draw(st.sets(st.integers(0, len(raw)))) | {0, len(raw)})
    runs = [raw[start:end] for start, end in pairwise(cuts)]
    stream = Detokenizer(Vocabulary(runs))
    return [*map(stream.push, range(len(runs))), stream.flush()]


def with_special(text, special):
    """Split the text into the fragments that a tokenizer with these special tokens would give."""
    return [Fragment(part, part in special) for part in re.split(f"({'|'.join(map(re.escape, special))})", text)]


def pushed(parser, pieces):
    """Return the parts that the parser gives before the reply ends."""
    fragments = (piece if isinstance(piece, Fragment) else Fragment(piece) for piece in pieces)
    return [part for fragment in fragments for part in parser.push([fragment])]


def read(parser, pieces):
    """Return the whole reply's blocks, with text as strings and each call as `Called` or `Broken`."""
    return [_plain(block) for block in fold(pushed(parser, pieces) + parser.finish())]


def calls_in(blocks):
    return [block for block in blocks if isinstance(block, Called)]


def _plain(block):
    if not isinstance(block, Call):
        return block.text if isinstance(block, Text) else block
    try:
        arguments = json.loads(block.arguments)
    except ValueError:
        arguments = None
    assert isinstance(arguments, dict) == block.is_complete, block
    return Called(block.name, arguments) if block.is_complete else Broken(block.name)
