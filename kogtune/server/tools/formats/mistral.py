"""Mistral's formats: `[TOOL_CALLS]`, then a JSON list of calls or (newer models) `NAME[CALL_ID]ID[ARGS]{...}`."""

import hashlib
import secrets
import string

from kogtune.server.tools import json_calls
from kogtune.server.tools.format import Message, ToolFormat
from kogtune.server.tools.parser import CallParser
from kogtune.server.tools.reader import MismatchError, Parsing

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

    def arranged(self, messages: list[Message]) -> list[Message]:
        """Rewrite call ids as nine letters or digits, because Mistral's templates refuse any other id."""
        return [message | _mistral_ids(message) for message in messages]

    def new_call_id(self) -> str:
        return "".join(secrets.choice(_ALPHANUMERIC) for _ in range(_ID_LENGTH))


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
