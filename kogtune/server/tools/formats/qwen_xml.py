"""The format of Qwen3-Coder and Qwen3.5, with a newline between each part and the next:

<tool_call><function=NAME><parameter=KEY>VALUE</parameter>...</function></tool_call>
"""

from kogtune.engine.structured.constraints import lark_text
from kogtune.server.tools import history
from kogtune.server.tools.format import ToolFormat
from kogtune.server.tools.history import Message
from kogtune.server.tools.parser import CallParser
from kogtune.server.tools.reader import MismatchError, Parsing
from kogtune.server.tools.rules import GAP, Rules
from kogtune.server.tools.schemas import Schema
from kogtune.server.tools.xml_grammar import name_text, parameters_rule
from kogtune.server.tools.xml_parser import END_FUNCTION, END_PARAMETER, PARAMETER, read_name, read_parameters

_OPEN, _CLOSE, _FUNCTION = "<tool_call>", "</tool_call>", "<function="


class QwenXml(ToolFormat):
    markers = _OPEN, _CLOSE, _FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER
    rereads_broken_calls = False

    def is_used_by(self, template: str) -> bool:
        return all(tag in template for tag in (_OPEN, _FUNCTION, PARAMETER))

    def read_calls(self, reply: CallParser) -> Parsing[None]:
        text = reply.text
        is_wrapped = yield from text.accept(_OPEN)  # Qwen3-Coder sometimes leaves this tag out
        yield from text.expect(_FUNCTION)
        tool = reply.tools.get(name := (yield from read_name(text)))
        if not tool and not is_wrapped:
            raise MismatchError
        reply.start_call(name)
        yield from read_parameters(reply, tool)
        yield from text.expect_or_end(_CLOSE) if is_wrapped else text.accept(_CLOSE)

    def calls_rule(self, rules: Rules) -> str:
        return rules.repeated(rules.rule(f"{rules.marker(_OPEN)} {_wrapped(rules)}"))

    def free_rule(self, rules: Rules) -> str:
        closing = rules.marker(_CLOSE)  # as text, it is part of the free text
        bare = _function(rules) + ("" if closing == lark_text(_CLOSE) else f" ({GAP} {closing})?")
        return rules.among_text({_OPEN: _wrapped(rules), _FUNCTION: bare})

    def arguments_rule(self, rules: Rules, schema: Schema) -> str:
        return parameters_rule(rules, schema)

    def arranged(self, messages: list[Message]) -> list[Message]:
        """Keep one system message, as Qwen3.5's template requires, and make every call's arguments an object."""
        return list(map(history.with_object_arguments, history.with_one_system_message(messages)))


def _function(rules: Rules) -> str:
    """Return the rule for what follows `<function=`."""
    return rules.one_of(f"{name_text(name)} {arguments}" for name, arguments in rules.arguments.items())


def _wrapped(rules: Rules) -> str:
    return rf'"\n{_FUNCTION}" {_function(rules)} "\n" {rules.marker(_CLOSE)}'
