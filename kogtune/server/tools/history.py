"""Rewrites a chat's past messages in the ways that several formats' templates require."""

from itertools import takewhile
from typing import Any

Message = dict[str, Any]


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Join the opening system messages, and make later ones the user's."""
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    system = [opening[0] | {"content": "\n".join(it["content"] for it in opening)}] if opening else []
    return system + [it | {"role": "user"} if it["role"] == "system" else it for it in messages[len(opening) :]]


def with_one_call_each(messages: list[Message]) -> list[Message]:
    """Give each call a message of its own, followed by its result. Only the first of them has the thoughts."""
    arranged: list[Message] = []
    unanswered: list[Message] = []
    for message in messages:
        if message["role"] == "tool" and unanswered:
            ids = [asking["tool_calls"][0]["id"] for asking in unanswered]
            answered = message.get("tool_call_id")
            arranged += unanswered.pop(ids.index(answered) if answered in ids else 0), message
            unanswered = [{key: it[key] for key in it if key != "reasoning_content"} for it in unanswered]
            continue
        arranged += unanswered
        unanswered = [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())]
        arranged += [] if unanswered else [message]
    return arranged + unanswered


def with_object_arguments(message: Message) -> Message:
    """Make a parameter of any arguments that aren't an object, for templates that loop over their items."""
    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(_with_object, calls))} if calls else message


def with_text_as_thoughts(message: Message) -> Message:
    """Move the text that came before a message's calls to the end of its thoughts."""
    if not (message.get("tool_calls") and message["content"]):
        return message
    texts = filter(None, [message.get("reasoning_content"), message["content"]])
    return message | {"reasoning_content": "\n\n".join(texts), "content": ""}


def _with_object(call: Message) -> Message:
    if isinstance(arguments := call["function"].get("arguments", {}), dict):
        return call
    return call | {"function": call["function"] | {"arguments": {"arguments": arguments}}}
