"""The parts of a reply as it streams, and the blocks that they add up to.

A call is a `CallStart`, any number of `Arguments`, and a `CallEnd`, with no other part among them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

# This ends the streamed arguments of an incomplete call. Frameworks read no arguments as {}, and LangChain closes any
# unfinished JSON and runs the call. It gives up at mismatched brackets, and one of these pairs is outside any string.
UNREPAIRABLE = ' {]" {]'


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the open call's arguments. They become valid JSON only if the call is complete."""

    text: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    """The open call has ended. If it was cut short or broke, what the model wrote for it follows as `Text`."""

    is_complete: bool


@dataclass(frozen=True, slots=True)
class Call:
    id: str
    name: str
    arguments: str  # a JSON object, if the call is complete
    is_complete: bool


Part = Text | Thought | CallStart | Arguments | CallEnd
Block = Text | Thought | Call


def joined(parts: Iterable[Part]) -> list[Part]:
    """Join each run of `Text`, `Thought` or `Arguments` into one part, and drop those that are empty."""
    result: list[Part] = []
    for _, group in groupby((part for part in parts if getattr(part, "text", True)), key=type):
        run = list(group)
        if len(run) > 1 and isinstance(first := run[0], Text | Thought | Arguments):
            run = [type(first)("".join(part.text for part in run if isinstance(part, Text | Thought | Arguments)))]
        result += run
    return result


def fold(parts: Iterable[Part]) -> list[Block]:
    """Return a whole reply's blocks in order, including any call that isn't complete."""
    blocks: list[Block] = []
    for part in joined(parts):
        match part:
            case CallStart():
                start, arguments = part, ""
            case Arguments():
                arguments = part.text
            case CallEnd():
                blocks.append(Call(start.id, start.name, arguments, part.is_complete))
            case _:
                blocks.append(part)
    return blocks
