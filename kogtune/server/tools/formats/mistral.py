"""Mistral's formats: `[TOOL_CALLS]`, then a JSON list of calls or (newer models) `NAME[CALL_ID]ID[ARGS]{...}`."""

import hashlib
import secrets
import string

from kogtune.engine.structured.constraints import lark_text
from kogtune.server.tools import json_calls
from kogtune.server.tools.format import ToolFormat
from kogtune.server.tools.history import Message
from kogtune.server.tools.parser import CallParser
from kogtune.server.tools.reader import LONGEST_RUN, MismatchError, Parsing
from kogtune.server.tools.rules import GAP, Rules

_CALLS, _CALL_ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ALPHANUMERIC = string.ascii_letters + string.digits
_NAME_CHARACTERS = frozenset(_ALPHANUMERIC + "_-.")
_ID_LENGTH = 9


class Mistral(ToolFormat):
    markers = _CALLS, _CALL_ID, _ARGUMENTS

    def is_used_by(self, template: str) -> bool:
        return _CALLS in template

    def read_calls(self, reply: CallParser) -> Parsing[None]:
        text = reply.text
        yield from text.expect(_CALLS)
        yield from text.skip_space()
        if not (name := (yield from text.take_while(_NAME_CHARACTERS.__contains__))):
            return (yield from json_calls.read_calls(reply))
        if (yield from text.accept(_CALL_ID)):
            yield from text.take_while(_ALPHANUMERIC.__contains__)
        yield from text.accept(_ARGUMENTS)
        if (yield from text.skip_space()) != "{":
            raise MismatchError
        reply.start_call(name)
        yield from json_calls.read_arguments(reply)

    def calls_rule(self, rules: Rules) -> str:
        opening = rules.marker(_CALLS)
        named = [rules.repeated(rules.rule(f"{opening} {call}")) for call in _named_call(rules)]
        return " | ".join([f"{opening} {GAP} {rules.json_list()}", *named])

    def free_rule(self, rules: Rules) -> str:
        return rules.among_text({_CALLS: rules.one_of([f"{GAP} {rules.json_list()}", *_named_call(rules)])})

    def arranged(self, messages: list[Message]) -> list[Message]:
        """Rewrite call ids as nine letters or digits, because Mistral's templates refuse any other id."""
        return [message | _mistral_ids(message) for message in messages]

    def new_call_id(self) -> str:
        return "".join(secrets.choice(_ALPHANUMERIC) for _ in range(_ID_LENGTH))


def _named_call(rules: Rules) -> list[str]:
    """Return the rule for a call in the newer format, unless no tool has a name that can be written in it."""
    between = rules.rule(f"({rules.marker(_CALL_ID)} /[a-zA-Z0-9]{{{_ID_LENGTH}}}/)? {rules.marker(_ARGUMENTS)}")
    calls = [
        f"{lark_text(name)} {between} {arguments}"
        for name, arguments in rules.arguments.items()
        if 0 < len(name) <= LONGEST_RUN and _NAME_CHARACTERS.issuperset(name)
    ]
    return [rules.one_of(calls)] if calls else []


def _mistral_ids(message: Message) -> Message:
    if message["role"] == "tool":
        return {"tool_call_id": _mistral_id(message.get("tool_call_id"))}
    calls = [call | {"id": _mistral_id(call["id"])} for call in message.get("tool_calls", ())]
    return {"tool_calls": calls} if calls else {}


def _mistral_id(given: str | None) -> str:
    """Return the id if Mistral accepts it, or else a hash of it.

    A hash keeps a call matched with its result, and keeps the next turn's prompt the same for the prefix cache.
    """
    if given and len(given) == _ID_LENGTH and set(given) <= set(_ALPHANUMERIC):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:_ID_LENGTH]
