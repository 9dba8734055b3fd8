"""The format of Llama 3.1 and later: `{"name": ..., "parameters": {...}}`.

The object is a call only if it names an offered tool, and comes before any text or follows `<|python_tag|>`.
"""

import json

from kogtune.engine.structured.constraints import lark_text
from kogtune.server.tools import history, json_calls
from kogtune.server.tools.format import ToolFormat
from kogtune.server.tools.history import Message
from kogtune.server.tools.parser import CallParser
from kogtune.server.tools.reader import SPACE, MismatchError, Parsing
from kogtune.server.tools.rules import ANY_TEXT, GAP, Rules

_PYTHON_TAG = "<|python_tag|>"
_SEPARATORS = SPACE + ";,"


class Llama3(ToolFormat):
    markers = (_PYTHON_TAG,)

    def is_used_by(self, template: str) -> bool:
        return "ipython" in template and "<function=" not in template

    def read_calls(self, reply: CallParser) -> Parsing[None]:
        if not (yield from reply.text.accept(_PYTHON_TAG)) and reply.has_spoken:
            raise MismatchError
        if (yield from reply.text.skip_space()) not in ("{", "["):
            raise MismatchError
        yield from json_calls.read_calls(reply, reply.tools)
        reply.end_call()
        yield from reply.text.take_while(_SEPARATORS.__contains__)

    def calls_rule(self, rules: Rules) -> str:
        # The terminals end where those of `%json` do, so that a JSON answer can begin as a call does.
        kind = r'("\"type\"" /: ?/ "\"function\"" /, ?/)?'
        call = rules.one_of(
            rf'"{{" {kind} "\"name\"" /: ?/ {_quoted(name)} /, ?/ "\"parameters\"" /: ?/ {arguments} "}}"'
            for name, arguments in rules.arguments.items()
        )
        return f"{rules.marker(_PYTHON_TAG)}? {rules.repeated(call, f'/;?/ {GAP}')}"

    def free_rule(self, rules: Rules) -> str:
        # Text may begin with JSON too, but not with JSON that names a tool.
        names = " | ".join(map(_quoted, rules.arguments))
        like_call = rf'/[\s;,]*[\[{{]/ {ANY_TEXT} "\"name\"" /\s*:\s*/ ({names}) {ANY_TEXT}'
        text = rules.terminal(f"{rules.text_without(_PYTHON_TAG)} & ~({like_call})")
        kind = r'("\"type\": \"function\"," /\s{0,16}/)?'
        heads = {
            name: rules.terminal(rf'/[\s;]{{0,4}}\{{\s{{0,16}}/ {kind} "\"name\": " {_quoted(name)}')
            for name in rules.arguments
        }
        call = rules.one_of(
            rf'{head} /,\s{{0,16}}/ "\"parameters\": " {rules.arguments[name]} /\s{{0,4}}\}}/'
            for name, head in heads.items()
        )
        calls = f"{call}+" if rules.allows_several else call
        tagged = f"{rules.after(text, _PYTHON_TAG)} {calls}"
        return f"({calls})? ({tagged})* {text}?" if rules.allows_several else f"{calls} | {tagged} | {text}?"

    def arranged(self, messages: list[Message]) -> list[Message]:
        return history.with_one_call_each(messages)


def _quoted(name: str) -> str:
    """Return the Lark for a tool's name as a JSON string."""
    return lark_text(json.dumps(name, ensure_ascii=False))
