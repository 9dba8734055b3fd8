"""A tool-call parser for each model family's format."""

import hashlib
import secrets
import string

from kogtune.server.calls import SPACE, Found, Message, Parsing, ToolParser, tool_call

_OPEN, _CLOSE, _THINK, _END_THINK = "<tool_call>", "</tool_call>", "<think>", "</think>"
_PYTHON_TAG = "<|python_tag|>"
_CALLS, _CALL_ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ALPHANUMERIC = string.ascii_letters + string.digits
_MISTRAL_ID_LENGTH = 9


class HermesParser(ToolParser):
    """Parses Qwen's format: a call, or a list of calls, in `<tool_call>` tags.

    The tags may appear any number of times among the text. Inside a `<think>` block they are plain text.
    """

    markers = _OPEN, _CLOSE, _THINK, _END_THINK
    _is_thinking = False

    def follow(self, prompt_ending: str) -> None:
        self._is_thinking = prompt_ending.rstrip().endswith(_THINK)

    def _calls_at(self, at: int) -> Parsing[Found | None]:
        if self._is_thinking:
            self._is_thinking = not (yield from self._past(at, _END_THINK))
        elif not (self._has_spoken or self._has_called) and (yield from self._past(at, _THINK)):
            self._is_thinking = True
        elif (body := (yield from self._past(at, _OPEN))) and (found := (yield from self._json_calls(body))):
            if end := (yield from self._past(found.end, _CLOSE)):
                return Found(found.calls, end)
            if not (yield from self._peek((yield from self._skip(found.end, SPACE)))):
                return found  # the reply ended in place of the closing tag
        return None


class Llama3Parser(ToolParser):
    """Parses Llama 3's format: `{"name": ..., "parameters": {...}}`.

    The object is a call only if it names an offered tool, and comes before any text or follows `<|python_tag|>`.
    """

    markers = (_PYTHON_TAG,)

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

    def _calls_at(self, at: int) -> Parsing[Found | None]:
        tagged = yield from self._past(at, _PYTHON_TAG)
        if not tagged and self._has_spoken:
            return None
        found = yield from self._json_calls(tagged or at)
        if not found or not all(call.name in self._names for call in found.calls):
            return None
        return Found(found.calls, (yield from self._skip(found.end, SPACE + ";,")))


class MistralParser(ToolParser):
    """Parses Mistral's formats: `[TOOL_CALLS]`, then a list of calls or (newer models) `NAME[CALL_ID]ID[ARGS]{...}`."""

    markers = _CALLS, _CALL_ID, _ARGUMENTS

    @staticmethod
    def new_call_id() -> str:
        return "".join(secrets.choice(_ALPHANUMERIC) for _ in range(_MISTRAL_ID_LENGTH))

    def arranged(self, messages: list[Message]) -> list[Message]:
        """Rewrite call ids as nine letters or digits, because Mistral's templates refuse any other id."""
        return [message | _mistral_ids(message) for message in messages]

    def _calls_at(self, at: int) -> Parsing[Found | None]:
        if not (body := (yield from self._past(at, _CALLS))):
            return None
        start = yield from self._skip(body, SPACE)
        at = yield from self._skip(start, _ALPHANUMERIC + "_-.")
        if not (name := self._held.text[start:at]):
            return (yield from self._json_calls(start))
        if call_id := (yield from self._past(at, _CALL_ID)):
            at = yield from self._skip(call_id, _ALPHANUMERIC)
        arguments, end = yield from self._json((yield from self._past(at, _ARGUMENTS)) or at)
        return Found([call], end) if (call := tool_call(name, arguments)) else None


def parser_for(template: str) -> type[ToolParser] | None:
    """Return the parser for the format that a chat template asks for, or None if no supported format is found."""
    if "tools" not in template or "<function=" in template:
        return None
    signs = {_OPEN: HermesParser, _CALLS: MistralParser, "ipython": Llama3Parser}
    return next((parser for sign, parser in signs.items() if sign in template), None)


def _mistral_ids(message: Message) -> Message:
    if message["role"] == "tool":
        return {"tool_call_id": _mistral_id(message.get("tool_call_id"))}
    calls = [call | {"id": _mistral_id(call["id"])} for call in message.get("tool_calls", ())]
    return {"tool_calls": calls} if calls else {}


def _mistral_id(given: str | None) -> str:
    """Return the id if Mistral accepts it, or else a hash of it.

    A hash keeps a call matched with its result, and keeps the next turn's prompt the same for the prefix cache.
    """
    if given and len(given) == _MISTRAL_ID_LENGTH and set(given) <= set(_ALPHANUMERIC):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:_MISTRAL_ID_LENGTH]
