"""The format of Granite 3: a marker, and then a JSON list of calls.

The templates ask for the special token `<|tool_call|>`, but Granite 3.1 writes `<tool_call>` in plain text.
"""

import json

from kogtune.server.tools import json_calls
from kogtune.server.tools.format import ToolFormat
from kogtune.server.tools.history import Message
from kogtune.server.tools.parser import CallParser
from kogtune.server.tools.reader import Parsing
from kogtune.server.tools.rules import GAP, Rules

_TOKEN, _TAG = "<|tool_call|>", "<tool_call>"


class Granite(ToolFormat):
    markers = _TOKEN, _TAG

    def is_used_by(self, template: str) -> bool:
        return _TOKEN in template

    def read_calls(self, reply: CallParser) -> Parsing[None]:
        if not (yield from reply.text.accept(_TOKEN)):
            yield from reply.text.expect(_TAG)
        yield from json_calls.read_calls(reply)

    def calls_rule(self, rules: Rules) -> str:
        return f"{rules.one_of(map(rules.marker, self.markers))} {GAP} {rules.json_list()}"

    def free_rule(self, rules: Rules) -> str:
        return rules.among_text(dict.fromkeys(self.markers, f"{GAP} {rules.json_list()}"))

    def arranged(self, messages: list[Message]) -> list[Message]:
        """Write past calls into `content`, as the templates ignore `tool_calls`, and give results Granite's role."""
        return [_as_text(message) for message in messages]


def _as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return message | {"role": "tool_response"}  # Granite 3.0's template drops a message whose role is "tool"
    if not message.get("tool_calls"):
        return message
    calls = json.dumps([call["function"] for call in message["tool_calls"]], ensure_ascii=False)
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": message["content"] + _TOKEN + calls}
