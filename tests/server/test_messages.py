"""`/v1/messages`, through the official client against a real server."""

import json
from typing import Literal

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.protocols import (
    CITY,
    MAX_CONTEXT,
    anthropic_client,
    ask,
    call_text,
    fail_after_one_step,
    with_tools_and_thoughts,
)
from tests.support.servers import OVERSIZED, Script

WEATHER = {"name": "weather", "description": "날씨", "input_schema": CITY}
HI = [{"role": "user", "content": "Hi"}]
ASKED = {"model": "it", "max_tokens": 80, "messages": HI}
THOUGHT_AND_CALL = "<think>Look it up.</think>One moment." + call_text("weather", city="서울")
EVENTS = TypeAdapter(RawMessageStreamEvent)


class Place(BaseModel):
    city: Literal["Paris", "서울"]


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    with with_tools_and_thoughts(model, tmp_path_factory) as served:
        yield served


@pytest.fixture(scope="module")
def messages(served):
    return anthropic_client(served).messages


@pytest.fixture
def script(served, monkeypatch):
    return Script(served, monkeypatch, "Sunny.")


@pytest.fixture
def post(served):
    return lambda path="/v1/messages", **body: ask(served, path, ASKED | body)


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_round_trip_with_thoughts_and_a_tool(messages, script, display):
    script.text = THOUGHT_AND_CALL
    thinking = {"type": "enabled", "budget_tokens": 1024, "display": display}
    asked = {"model": "it", "tools": [WEATHER], "system": "Be brief.", "thinking": thinking}
    with messages.stream(**asked, max_tokens=80, messages=HI) as stream:
        first = stream.get_final_message()
    thought, text, call = first.content
    assert thought.thinking == ("Look it up." if display == "summarized" else "")
    assert thought.signature
    assert (text.text, call.name, call.input, first.stop_reason) == (
        "One moment.",
        "weather",
        {"city": "서울"},
        "tool_use",
    )
    assert 0 < first.usage.output_tokens_details.thinking_tokens < first.usage.output_tokens

    script.text = "Sunny."
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "offline", "is_error": True}
    asked["messages"] = [
        *HI,
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "secret"}, *first.content]},
        {"role": "user", "content": [result, {"type": "text", "text": "Guess."}]},
    ]
    second = messages.create(**asked, max_tokens=80)
    assert ([block.text for block in second.content], second.stop_reason) == (["Sunny."], "end_turn")
    tools, chat = script.prompts[-1].split("\n", 1)
    assert json.loads(tools.removeprefix("tools: "))[0]["function"]["parameters"] == CITY
    assert chat == (
        "budget: 1024\nsystem: Be brief.\nuser: Hi\nassistant: <think>Look it up.</think>One moment."
        f'<tool_call>{{"name": "weather", "arguments": {{"city": "서울"}}}}</tool_call>\n'
        f"tool {call.id}: Error: offline\nuser: Guess.\nassistant:"
    )
    usage = second.usage
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == messages.count_tokens(**asked).input_tokens


def test_replies_are_valid_in_the_clients_own_types(post, script):
    script.text = THOUGHT_AND_CALL
    asked = {"tools": [WEATHER], "thinking": {"type": "adaptive"}}
    Message.model_validate(post(**asked)[1])
    events = [event for event in post(**asked, stream=True)[1] if event["type"] != "ping"]
    kinds = [EVENTS.validate_python(event).type for event in events]
    assert [kind for kind in kinds if kind != "content_block_delta"] == [
        "message_start",
        *("content_block_start", "content_block_stop") * 3,
        *("message_delta", "message_stop"),
    ]


def test_what_claude_code_sends_is_accepted(post, script, warnings):
    cached = {"type": "text", "cache_control": {"type": "ephemeral"}}
    call = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {}}
    status, answer = post(
        "/v1/messages?beta=true",
        max_tokens=32000,
        system=[{"type": "text", "text": "x-anthropic-billing-header: cch=1a2b3;"}, cached | {"text": "Write code."}],
        messages=[
            {"role": "user", "content": [cached | {"text": "Hi"}]},
            {"role": "system", "content": "A reminder."},
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1"}]},
            {"role": "system", "content": [cached | {"text": "Another."}]},
        ],
        tools=[WEATHER | {"cache_control": cached["cache_control"]}],
        metadata={"user_id": "me"},
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        temperature=1,
    )
    assert (status, answer["content"], warnings()) == (200, [{"type": "text", "text": "Sunny."}], [])
    assert script.prompts[-1].split("\n", 1)[1] == (
        "effort: high\nsystem: Write code.\nuser: Hi\nA reminder.\n"
        'assistant: <tool_call>{"name": "weather", "arguments": {}}</tool_call>\ntool toolu_1: Another.\nassistant:'
    )


def test_random_weights_obey_a_format_and_a_forced_tool(served, messages):
    assert isinstance(messages.parse(**ASKED, output_format=Place).parsed_output, Place)
    with anthropic_client(served).beta.messages.stream(**ASKED, output_format=Place) as stream:
        assert isinstance(stream.get_final_message().parsed_output, Place)
    tools = [WEATHER | {"strict": True}, WEATHER | {"name": "time", "strict": True}]
    one_of_any = {"type": "any", "disable_parallel_tool_use": True}
    for choice, offered in (({"type": "tool", "name": "time"}, tools), (one_of_any, tools[1:])):
        [call] = messages.create(**ASKED, tools=offered, tool_choice=choice).content
        assert call.name == "time"
        Place.model_validate(call.input)


def test_a_choice_limits_the_calls(messages, script):
    script.text = call_text("weather", city="Paris") * 2
    for choice, calls in (({}, 2), ({"disable_parallel_tool_use": True}, 1), ({"type": "none"}, 0)):
        reply = messages.create(**ASKED, tools=[WEATHER], tool_choice={"type": "auto"} | choice)
        assert [block.type for block in reply.content].count("tool_use") == calls
    assert script.prompts[-1] == "user: Hi\nassistant:<think></think>"  # with no `thinking`, it is off


def test_a_final_assistant_message_is_continued(messages, script):
    reply = messages.create(**ASKED | {"messages": [*HI, {"role": "assistant", "content": "It is"}]})
    assert (script.prompts[-1], reply.content[0].text) == ("user: Hi\nassistant: It is", "Sunny.")
    messages.create(**ASKED | {"messages": [*HI, {"role": "assistant", "content": []}]})
    assert script.prompts[-1] == "user: Hi\nassistant:<think></think>"


def test_why_a_reply_stopped(messages, script):
    script.text = "one two three four five six"

    def ending(**changes):
        reply = messages.create(**ASKED | changes)
        return reply.content[0].text, reply.stop_reason, reply.stop_sequence

    assert ending(stop_sequences=["six", " thr"]) == ("one two", "stop_sequence", " thr")
    assert ending(stop_sequences=["one"]) == ("", "stop_sequence", "one")
    assert ending(max_tokens=2) == ("one two", "max_tokens", None)
    room = MAX_CONTEXT - messages.count_tokens(model="it", messages=HI).input_tokens
    full = [{"role": "user", "content": "Hi" + " a" * (room - 2)}]
    assert ending(messages=full) == ("one two", "model_context_window_exceeded", None)


def test_a_call_that_is_cut_short_is_never_a_tool_use(messages, script):
    script.text = call_text("weather", city="Paris", note="and so on " * 20)
    with messages.stream(**ASKED | {"max_tokens": 50}, tools=[WEATHER]) as stream:
        cut = stream.get_final_message()
    assert ([block.type for block in cut.content], cut.stop_reason) == (["text"], "max_tokens")
    assert '"city": "Paris"' in cut.content[0].text


@pytest.mark.parametrize(
    ("max_tokens", "eager", "is_held"), [(4096, None, False), (1024, None, True), (4096, False, True)]
)
def test_input_is_held_back_only_near_max_tokens_or_on_request(post, script, max_tokens, eager, is_held):
    script.text = call_text("weather", city="Paris", note="and so on " * 20)
    _, events = post(tools=[WEATHER | {"eager_input_streaming": eager}], max_tokens=max_tokens, stream=True)
    kinds = [event["type"] for event in events]
    assert kinds[1] == ("ping" if is_held else "content_block_start")
    assert kinds.count("content_block_delta") > 20


def test_eager_input_is_streamed_as_it_is_written_and_fails_if_it_is_cut(post, script):
    script.text = call_text("weather", city="Paris", note="and so on " * 20)
    eager = {"tools": [WEATHER | {"eager_input_streaming": True}], "stream": True}
    pieces = [it["delta"]["partial_json"] for it in post(**eager, max_tokens=200)[1] if "index" in it and "delta" in it]
    assert len(pieces) > 20
    assert json.loads("".join(pieces))["note"] == "and so on " * 20
    kinds = [event["type"] for event in post(**eager, max_tokens=50)[1]]
    assert kinds[-2:] == ["content_block_delta", "error"]
    assert "content_block_stop" not in kinds


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        (user({"type": "image"}), "messages[0].content[0]: blocks of type 'image'"),
        (user({"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]}), "type 'image'"),
        (user({"type": "tool_result", "tool_use_id": "a"}), "no such call"),
        (user({"type": "thinking", "thinking": "Hm."}), "the role assistant"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305'"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "time"}}, "no tool named 'time'"),
        ({"tool_choice": {"type": "any"}}, "no tool to call"),
        ({"mcp_servers": [{}]}, "mcp_servers: this isn't implemented"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "output_config.format"),
        (
            {
                "messages": [*HI, {"role": "assistant", "content": "{"}],
                "output_format": {"type": "json_schema", "schema": CITY},
            },
            "can't continue",
        ),
        (user({"type": "text", "text": " a" * MAX_CONTEXT}), "prompt is too long"),
    ],
)
def test_a_refusal_names_its_cause(post, body, words):
    status, answer = post(**body)
    assert (status, answer["type"], answer["error"]["type"]) == (400, "error", "invalid_request_error")
    assert words in answer["error"]["message"]


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
def test_every_error_has_anthropics_body(served, path, monkeypatch):
    def kind(status, answer):
        assert (answer.keys(), answer["error"].keys()) == ({"type", "error"}, {"type", "message"})
        return status, answer["error"]["type"]

    assert kind(*served.ask(ASKED, path, {"x-api-key": "guess"})) == (401, "authentication_error")
    assert kind(*ask(served, path, b"{")) == (400, "invalid_request_error")
    assert kind(*ask(served, path, ASKED | {"model": "claude"})) == (404, "not_found_error")
    assert kind(*ask(served, f"{path}/batches", ASKED)) == (404, "not_found_error")
    assert kind(*ask(served, path, OVERSIZED)) == (413, "request_too_large")
    monkeypatch.setattr(served.engine, "_queue_limit", -8)
    assert kind(*ask(served, path, ASKED)) == (429, "rate_limit_error")


def test_a_prompt_past_the_context_can_be_counted(messages):
    long = user({"type": "text", "text": " a" * MAX_CONTEXT})
    assert messages.count_tokens(model="it", **long).input_tokens > MAX_CONTEXT


def test_a_failure_in_a_stream_raises_in_the_client(served, messages, script, monkeypatch):
    fail_after_one_step(served, monkeypatch)
    stream = messages.create(**ASKED, stream=True)
    with pytest.raises(anthropic.APIStatusError, match="it broke") as caught:
        list(stream)
    assert caught.value.body["error"]["type"] == "api_error"
