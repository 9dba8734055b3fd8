"""In each protocol, what a stream adds up to is the whole reply. The three protocols also agree with each other."""

import json
import random
from collections import Counter

import pytest

from tests.support.protocols import CITY, KEY, anthropic_client, ask, call_text, with_tools_and_thoughts
from tests.support.servers import Script

CASES = 25
HI = [{"role": "user", "content": "Hi"}]
FUNCTION = {"name": "f", "parameters": CITY}
WORDS = ["Sunny", " and warm.", "\n\n", " ", "안녕 😀", '"quoted\\"', "END", " <", "{}", "data: x\n\n", "</think>"]
CALLS = [
    call_text("f"),
    call_text("f", city="서울"),
    call_text("f", deep={"a": [1, None]}, text='}"\n</tool_call> END'),
]
BROKEN_CALLS = ['<tool_call>{"name": "f", "arguments": {"a": 1, oops}}</tool_call>', '<tool_call>{"name": "f", "argu']


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    with with_tools_and_thoughts(model, tmp_path_factory) as served:
        yield served


def random_case(seed):
    """Return what the model writes, the stop strings, and the most tokens."""
    chance = random.Random(seed)
    thoughts = f"<think>\n{''.join(chance.choices(WORDS[:-1], k=chance.randrange(4)))}\n</think>\n\n"
    pieces = [
        chance.choice(chance.choice([WORDS, WORDS, CALLS, CALLS + BROKEN_CALLS])) for _ in range(chance.randrange(5))
    ]
    stops = chance.sample(["END", "warm", "😀", "nny a", "ity"], k=chance.choice([0, 0, 2]))
    return chance.choice(["", thoughts]) + "".join(pieces), stops, chance.choice([300, 300, chance.randrange(1, 40)])


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def chat_reply(server, stops, max_tokens):
    body = {"messages": HI, "tools": [{"type": "function", "function": FUNCTION}], "separate_reasoning": True}
    body |= {"stop": stops, "max_tokens": max_tokens}
    [whole] = ask(server, "/v1/chat/completions", body)[1]["choices"]
    choices = [chunk["choices"][0] for chunk in ask(server, "/v1/chat/completions", body | {"stream": True})[1]]
    calls = {}
    for delta in (choice["delta"] for choice in choices):
        for call in delta.get("tool_calls", ()):
            function = calls.setdefault(call["index"], call["function"] | {"arguments": ""})
            function["arguments"] += call["function"]["arguments"]
    streamed = ["".join(it["delta"].get(key) or "" for it in choices) for key in ("reasoning_content", "content")]

    message = whole["message"]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    assert streamed == [message.get("reasoning_content") or "", message["content"] or ""]
    assert [call for call in calls.values() if is_json(call["arguments"])] == functions
    assert choices[-1]["finish_reason"] == whole["finish_reason"]
    return (
        *streamed,
        [(it["name"], json.loads(it["arguments"])) for it in functions],
        whole["finish_reason"] == "length",
    )


def responses_reply(responses, stops, max_tokens):
    asked = {"model": "it", "input": HI, "tools": [{"type": "function", **FUNCTION}], "max_output_tokens": max_tokens}
    whole = responses.create(**asked, extra_body={"stop": stops})
    with responses.stream(**asked, extra_body={"stop": stops}) as stream:
        events = list(stream)

    def text_of(item):
        return item.arguments if item.type == "function_call" else item.content[0].text

    def summary(items):
        return [(item.type, item.status, getattr(item, "name", None), text_of(item)) for item in items]

    done = [event.item for event in events if event.type == "response.output_item.done"]
    for index, item in enumerate(done):
        deltas = [
            it for it in events if it.type.endswith(".delta") and (it.item_id, it.output_index) == (item.id, index)
        ]
        assert "".join(event.delta for event in deltas) == text_of(item)
    kept = [item for item in done if item.type != "function_call" or is_json(item.arguments)]
    last = events[-1].response
    assert summary(kept) == summary(last.output) == summary(whole.output)
    assert (events[-1].type, last.status) == (f"response.{whole.status}", whole.status)
    assert last.usage.output_tokens_details == whole.usage.output_tokens_details

    thoughts = "".join(text_of(item) for item in whole.output if item.type == "reasoning")
    calls = [(item.name, json.loads(item.arguments)) for item in whole.output if item.type == "function_call"]
    return thoughts, whole.output_text, calls, whole.status == "incomplete"


def messages_reply(messages, stops, max_tokens):
    asked = {"model": "it", "messages": HI, "tools": [{"name": "f", "input_schema": CITY}]}
    asked |= {"thinking": {"type": "adaptive"}, "stop_sequences": stops, "max_tokens": max_tokens}
    whole = messages.create(**asked)
    with messages.stream(**asked) as stream:
        streamed = stream.get_final_message()

    def summary(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens_details

    assert summary(streamed) == summary(whole)
    thoughts, text = ("".join(getattr(block, key, "") for block in whole.content) for key in ("thinking", "text"))
    calls = [(block.name, block.input) for block in whole.content if block.type == "tool_use"]
    return thoughts, text, calls, whole.stop_reason == "max_tokens"


@pytest.mark.parametrize("seeds", [range(CASES), pytest.param(range(CASES, 150), marks=pytest.mark.slow)])
def test_streamed_equals_whole_in_every_protocol(served, monkeypatch, seeds):
    script, seen = Script(served, monkeypatch, ""), Counter()
    responses, messages = served.client(KEY).responses, anthropic_client(served).messages
    for seed in seeds:
        script.text, *limits = random_case(seed)
        chat = chat_reply(served, *limits)
        assert responses_reply(responses, *limits) == messages_reply(messages, *limits) == chat, seed
        thoughts, text, calls, is_cut = chat
        seen.update(
            thoughts=bool(thoughts),
            calls=bool(calls),
            cut=is_cut,
            unfinished_calls='"name"' in text,
            stopped=any(stop in script.text for stop in limits[0]),
        )
    assert min(seen.values()) >= 3, seen
