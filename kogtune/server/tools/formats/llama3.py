"""The format of Llama 3.1 and later: `{"name": ..., "parameters": {...}}`.

The object is a call only if it names an offered tool, and comes before any text or follows `<|python_tag|>`.
"""

from kogtune.server.tools import json_calls
from kogtune.server.tools.format import Message, ToolFormat
from kogtune.server.tools.parser import CallParser
from kogtune.server.tools.reader import SPACE, MismatchError, Parsing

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

    def arranged(self, messages: list[Message]) -> list[Message]:
        """Give each call a message of its own, followed by its result."""
        arranged: list[Message] = []
        unanswered: list[Message] = []
        for message in messages:
            if message["role"] == "tool" and unanswered:
                ids = [asking["tool_calls"][0]["id"] for asking in unanswered]
                answered = message.get("tool_call_id")
                arranged += unanswered.pop(ids.index(answered) if answered in ids else 0), message
                continue
            arranged += unanswered
            unanswered = [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())]
            arranged += [] if unanswered else [message]
        return arranged + unanswered
