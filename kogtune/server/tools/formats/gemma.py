"""The format of Gemma 4: `<|tool_call>call:NAME{key:<|"|>text<|"|>,count:3}<tool_call|>`."""

from kogtune.server.tools import history
from kogtune.server.tools.format import ToolFormat
from kogtune.server.tools.gemma_grammar import label_text, object_rule
from kogtune.server.tools.gemma_parser import QUOTE, read_label, read_members
from kogtune.server.tools.history import Message
from kogtune.server.tools.parser import CallParser
from kogtune.server.tools.reader import Parsing
from kogtune.server.tools.rules import Rules
from kogtune.server.tools.schemas import Schema

_OPEN, _CLOSE, _CALL = "<|tool_call>", "<tool_call|>", "call:"


class Gemma(ToolFormat):
    markers = _OPEN, _CLOSE, QUOTE
    rereads_broken_calls = False

    def is_used_by(self, template: str) -> bool:
        return _OPEN in template

    def read_calls(self, reply: CallParser) -> Parsing[None]:
        text = reply.text
        yield from text.expect(_OPEN)
        yield from text.expect(_CALL)
        reply.start_call((yield from read_label(text, "{")))
        yield from read_members(text, reply.write)
        yield from text.expect_or_end(_CLOSE)

    def calls_rule(self, rules: Rules) -> str:
        return rules.repeated(rules.rule(f"{rules.marker(_OPEN)} {_call(rules)}"))

    def free_rule(self, rules: Rules) -> str:
        return rules.among_text({_OPEN: _call(rules)})

    def arguments_rule(self, rules: Rules, schema: Schema) -> str:
        return object_rule(rules, schema)

    def arranged(self, messages: list[Message]) -> list[Message]:
        """Make thoughts of the text before calls. The templates would write it after the results, and end the turn."""
        return [history.with_text_as_thoughts(history.with_object_arguments(message)) for message in messages]


def _call(rules: Rules) -> str:
    """Return the rule for what follows the opening tag."""
    named = rules.one_of(f"{label_text(name, '{')} {arguments}" for name, arguments in rules.arguments.items())
    return f'"{_CALL}" {named} {rules.marker(_CLOSE)}'
