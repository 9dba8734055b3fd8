"""The format of gpt-oss: a message to `functions.NAME`, whose text is the JSON arguments. A reply has one call.

`ChannelParser` reads the reply first, and passes on a call's header in the one form that `read_calls` reads.
"""

import json
import re

from kogtune.engine.errors import ConstraintError
from kogtune.engine.structured.constraints import lark_text
from kogtune.engine.text.harmony import CHANNEL, COMMENTARY, CONSTRAIN, END, FINAL, MESSAGE, ROLE, START, TO_FUNCTION
from kogtune.server.tools import history, json_calls
from kogtune.server.tools.choice import Tool
from kogtune.server.tools.format import ToolFormat
from kogtune.server.tools.history import Message
from kogtune.server.tools.parser import CallParser
from kogtune.server.tools.reader import LONGEST_RUN, MismatchError, Parsing
from kogtune.server.tools.rules import Rules
from kogtune.server.tools.schemas import parameters_of

_NAME = re.compile(rf"[^\s<]{{1,{LONGEST_RUN}}}")
_CALL = "<|call|>"


class Harmony(ToolFormat):
    markers = CHANNEL, MESSAGE, _CALL

    def is_used_by(self, template: str) -> bool:
        return CHANNEL + COMMENTARY in template

    def read_calls(self, reply: CallParser) -> Parsing[None]:
        text = reply.text
        yield from text.expect(f"{CHANNEL}{COMMENTARY} {TO_FUNCTION}")
        name = yield from text.take_while(lambda character: bool(_NAME.match(character)))
        yield from text.expect(MESSAGE)
        is_empty = yield from text.accept(_CALL)  # the model ended the call with no arguments
        if not name or not (is_empty or (yield from text.skip_space()) == "{"):
            raise MismatchError
        reply.start_call(name)
        if not is_empty:
            yield from json_calls.read_arguments(reply)
            yield from text.accept(_CALL)

    def calls_rule(self, rules: Rules) -> str:
        return rules.one_of(f"{_call_header(rules, name)} {arguments}" for name, arguments in rules.arguments.items())

    def free_rule(self, rules: Rules) -> str:
        text = rules.text_without(CHANNEL)
        preamble = f"{rules.marker(CHANNEL + COMMENTARY + MESSAGE)} {text}? {rules.marker(END + START + ROLE)}"
        return f"({preamble})? ({self.calls_rule(rules)} | {self.answer_header(rules)} {text}?)"

    def answer_header(self, rules: Rules) -> str:
        return rules.marker(CHANNEL + FINAL + MESSAGE)

    def arranged(self, messages: list[Message]) -> list[Message]:
        """Keep one system message and one call in each message, since the template drops the rest.

        The text before a call joins its thoughts, because the template refuses a call that has both.
        """
        messages = list(map(history.with_text_as_thoughts, history.with_one_system_message(messages)))
        return [
            it | {"thinking": it["reasoning_content"]} if it.get("reasoning_content") else it
            for it in history.with_one_call_each(messages)
        ]

    def declared(self, tool: Tool) -> Tool:
        """Make strings of the description and of an `enum`'s or `oneOf`'s default, as the template requires."""
        function = tool["function"] | {"description": tool["function"].get("description") or ""}
        if isinstance(properties := parameters_of(tool).get("properties"), dict):
            printable = {key: _with_default_as_text(schema) for key, schema in properties.items()}
            function["parameters"] = function["parameters"] | {"properties": printable}
        return tool | {"function": function}


def _with_default_as_text(schema: object) -> object:
    if not (isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))):
        return schema
    default = schema.get("default", "")
    return schema if isinstance(default, str) else schema | {"default": json.dumps(default)}


def _call_header(rules: Rules, name: str) -> str:
    """Match a header with the recipient after the channel, as the model writes it, or before, as the template does."""
    if not _NAME.fullmatch(name):
        raise ConstraintError(
            f"this model writes a tool's name in a header, which can't hold {name[:100]!r}; "
            f"use 1 to {LONGEST_RUN} characters, with no '<' or whitespace"
        )
    recipient, channel = f" {TO_FUNCTION}{name}", rules.marker(CHANNEL)
    after, before = (rules.terminal(f"{lark_text(it)} /( json| )?/") for it in (COMMENTARY + recipient, COMMENTARY))
    content_type = rules.marker(f"{CONSTRAIN}json")
    return f"({channel} {after} | {lark_text(recipient)} {channel} {before}) ({content_type})? {rules.marker(MESSAGE)}"
