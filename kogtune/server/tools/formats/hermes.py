"""The format of Hermes, Qwen2.5, Qwen3 and SmolLM2: a JSON call, or a list of calls, in `<tool_call>` tags."""

from kogtune.server.tools import json_calls
from kogtune.server.tools.format import ToolFormat
from kogtune.server.tools.parser import CallParser
from kogtune.server.tools.reader import Parsing
from kogtune.server.tools.rules import GAP, Rules

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class Hermes(ToolFormat):
    markers = _OPEN, _CLOSE

    def is_used_by(self, template: str) -> bool:
        return _OPEN in template and "<function=" not in template

    def read_calls(self, reply: CallParser) -> Parsing[None]:
        yield from reply.text.expect(_OPEN)
        yield from json_calls.read_calls(reply)
        yield from reply.text.expect_or_end(_CLOSE)

    def calls_rule(self, rules: Rules) -> str:
        single, listed = (
            rules.rule(f"{rules.marker(_OPEN)} {_closed(rules, body)}")
            for body in (rules.json_call(), rules.json_list())
        )
        return f"{rules.repeated(single)} | {listed}"

    def free_rule(self, rules: Rules) -> str:
        return rules.among_text({_OPEN: _closed(rules, f"({rules.json_call()} | {rules.json_list()})")})


def _closed(rules: Rules, body: str) -> str:
    return f"{GAP} {body} {GAP} {rules.marker(_CLOSE)}"
