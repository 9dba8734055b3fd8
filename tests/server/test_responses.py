"""`/v1/responses`, through the official client against a real server."""

import json
import re
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from kogtune.server.errors import ApiError
from kogtune.server.responses.store import ResponseStore, StoredResponse
from tests.support.protocols import CITY, KEY, ask, call_text, fail_after_one_step, with_tools_and_thoughts
from tests.support.servers import Script

WEATHER = {"type": "function", "name": "weather", "description": "날씨", "parameters": CITY}
TIME = WEATHER | {"name": "time"}
THOUGHT_AND_CALL = "<think>Look it up.</think>One moment." + call_text("weather", city="서울")
EVENTS = TypeAdapter(ResponseStreamEvent)


class Place(BaseModel):
    city: Literal["Paris", "서울"]


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    with with_tools_and_thoughts(model, tmp_path_factory) as served:
        yield served


@pytest.fixture(scope="module")
def responses(served):
    return served.client(KEY).responses


@pytest.fixture
def script(served, monkeypatch):
    return Script(served, monkeypatch, "Sunny.")


@pytest.fixture
def post(served):
    return lambda **body: ask(served, "/v1/responses", {"input": "Hi"} | body)


def test_a_round_trip_gives_one_prompt_however_the_history_is_sent(responses, script):
    script.text = THOUGHT_AND_CALL
    asked = {"model": "it", "tools": [WEATHER], "instructions": "Be brief."}
    question = [{"role": "developer", "content": "Use metric."}, {"role": "user", "content": "Weather?"}]
    first = responses.create(**asked, input=question, include=["reasoning.encrypted_content"])
    thought, message, call = first.output
    assert (thought.content[0].text, first.output_text, first.status) == ("Look it up.", "One moment.", "completed")
    assert (call.name, json.loads(call.arguments), call.status) == ("weather", {"city": "서울"}, "completed")
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    script.text = "Sunny."
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "26"}
    second = responses.create(**asked, input=[*question, *first.output, result])
    assert second.output_text == "Sunny."
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 1
    tools, chat = script.prompts[-1].split("\n", 1)
    assert json.loads(tools.removeprefix("tools: "))[0]["function"]["parameters"] == CITY
    assert chat == (
        "system: Be brief.\nUse metric.\nuser: Weather?\nassistant: <think>Look it up.</think>One moment."
        f'<tool_call>{{"name": "weather", "arguments": {{"city": "서울"}}}}</tool_call>\ntool {call.call_id}: 26\n'
        "assistant:"
    )

    references = [{"type": "item_reference", "id": thought.id}, {"id": message.id}, {"id": call.id}]
    bare = {"type": "reasoning", "summary": []}
    for history in (
        {"previous_response_id": first.id, "input": [result]},
        {"input": [*question, *references, result]},
        {"input": [*question, bare | {"id": thought.id}, message, call, result]},
        {"input": [*question, bare | {"encrypted_content": thought.encrypted_content}, message, call, result]},
    ):
        responses.create(**asked, **history)
        assert script.prompts[-1] == f"{tools}\n{chat}"


def test_a_stream_has_every_event_in_the_clients_own_types(post, script):
    script.text = THOUGHT_AND_CALL
    _, events = post(tools=[WEATHER], stream=True)
    for event in events:
        EVENTS.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert kinds.count("function_call_arguments.delta") > 1
    assert [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"),
        "completed",
    ]
    Response.model_validate(post(tools=[WEATHER])[1])


def test_random_weights_obey_a_format_and_a_forced_tool(responses):
    asked = {"model": "it", "input": "Where?", "reasoning": {"effort": "none"}, "max_output_tokens": 60}
    assert isinstance(responses.parse(**asked, text_format=Place).output_parsed, Place)
    with responses.stream(**asked, text_format=Place) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Place)
    any_object = responses.create(**asked | {"max_output_tokens": 2}, text={"format": {"type": "json_object"}})
    assert any_object.output_text.startswith("{")

    named = {"type": "function", "name": "time"}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [named]}
    tools = [WEATHER | {"strict": True}, TIME | {"strict": True}]
    for choice, offered in ((named, tools), (allowed, tools), ("required", tools[1:])):
        [call] = responses.parse(**asked, tools=offered, tool_choice=choice, parallel_tool_calls=False).output
        assert call.name == "time"
        Place.model_validate(call.parsed_arguments)


def test_the_choice_and_the_effort_reach_the_template(responses, script):
    responses.create(model="it", input="Hi", tools=[WEATHER], tool_choice="none", reasoning={"effort": "low"})
    assert script.prompts[-1] == "effort: low\nuser: Hi\nassistant:"
    responses.create(model="it", input="Hi", reasoning={"effort": "none", "summary": "auto"})
    assert script.prompts[-1].endswith("<think></think>")


def test_logprobs_are_those_of_chat_completions(served, responses):
    asked = {"model": "it", "temperature": 0, "top_logprobs": 2}
    messages = [{"role": "user", "content": "Hi"}]
    chat = served.client(KEY).chat.completions.create(**asked, messages=messages, logprobs=True, max_tokens=4)
    expected = chat.choices[0].logprobs.content
    events = list(responses.create(**asked, input="Hi", max_output_tokens=4, stream=True))
    [part] = events[-1].response.output[0].content
    assert [(it.token, it.bytes, len(it.top_logprobs)) for it in part.logprobs] == [
        (it.token, it.bytes, 2) for it in expected
    ]
    assert [it.logprob for it in part.logprobs] == pytest.approx([it.logprob for it in expected], abs=0.05)
    streamed = [it.logprob for event in events if event.type == "response.output_text.delta" for it in event.logprobs]
    assert streamed == [it.logprob for it in part.logprobs]
    included = responses.create(model="it", input="Hi", max_output_tokens=1, include=["message.output_text.logprobs"])
    assert [it.top_logprobs for it in included.output[0].content[0].logprobs] == [[]]


def test_a_call_that_is_cut_at_any_token_cannot_be_run(post, script):
    script.text = call_text("weather", city="Paris")
    unfinished = 0
    for tokens in range(1, post(tools=[WEATHER])[1]["usage"]["output_tokens"] - 3):
        _, events = post(tools=[WEATHER], max_output_tokens=tokens, stream=True)
        response = events[-1]["response"]
        assert (events[-1]["type"], response["status"]) == ("response.incomplete", "incomplete")
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        assert [item["type"] for item in response["output"]] == ["message"]
        assert "response.function_call_arguments.done" not in [event["type"] for event in events]
        for item in (event["item"] for event in events if event["type"] == "response.output_item.done"):
            if item["type"] == "function_call":
                unfinished += 1
                assert item["status"] == "incomplete"
                # LangChain repairs any unfinished JSON, unless it has mismatched brackets outside its strings.
                assert "{]" in re.sub(r'"[^"]*("|$)', "", item["arguments"])
    assert unfinished > 3


def test_a_stored_response_can_be_read_continued_and_deleted(served, responses, script):
    first = responses.create(model="it", input="One", instructions="Only now.", metadata={"a": "b"})
    assert responses.retrieve(first.id).to_dict() == first.to_dict()
    assert (first.metadata, first.instructions) == ({"a": "b"}, "Only now.")
    with responses.stream(model="it", input="Two", previous_response_id=first.id) as stream:
        second = stream.get_final_response()
    responses.create(model="it", input="Three", previous_response_id=second.id)
    assert script.prompts[-1] == "user: One\nassistant: Sunny.\nuser: Two\nassistant: Sunny.\nuser: Three\nassistant:"

    stranger = served.client("guess").responses
    for use in (stranger.retrieve, stranger.delete):
        with pytest.raises(openai.AuthenticationError):
            use(first.id)
    with pytest.raises(openai.BadRequestError, match="stream"):
        responses.retrieve(first.id, stream=True)
    responses.delete(first.id)
    unstored = responses.create(model="it", input="One", store=False)
    for gone in (first, unstored):
        for use in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError, match=gone.id):
                use(gone.id)
        with pytest.raises(openai.NotFoundError, match=gone.output[0].id):
            responses.create(model="it", input=[{"type": "item_reference", "id": gone.output[0].id}])
    with pytest.raises(openai.BadRequestError, match=f"it continues '{first.id}'") as caught:
        responses.create(model="it", input="Three", previous_response_id=second.id)
    assert caught.value.code == "previous_response_not_found"


def test_references_cannot_multiply_a_small_body(responses, post, script, monkeypatch):
    monkeypatch.setattr("kogtune.server.responses.items.MAX_REFERENCED_BYTES", 100)
    reference = {"id": responses.create(model="it", input="Hi").output[0].id}
    assert post(input=[reference])[0] == 200
    assert "the items that it refers to" in post(input=[reference] * 3)[1]["error"]["message"]


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"tools": [WEATHER, {"type": "web_search"}]}, "tools[1]", "'web_search'"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name", "required"),
        ({"tools": [WEATHER], "tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search'"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "time"}}, "tool_choice", "'time'"),
        ({"tool_choice": "required"}, "tool_choice", "no tool"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]", "'input_image'"),
        ({"input": [{"type": "computer_call"}]}, "input[0]", "'computer_call'"),
        ({"input": [{"type": "function_call_output", "call_id": "c", "output": ""}]}, "input", "no such call"),
        ({"input": [3]}, "input[0]", "an object"),
        ({"input": []}, "input", "at least one"),
        ({"background": True}, "background", "isn't implemented"),
        ({"conversation": "conv_1"}, "conversation", "isn't implemented"),
        ({"truncation": "auto"}, "truncation", "isn't implemented"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format", "schema"),
        ({"previous_response_id": "resp_1"}, "previous_response_id", "'resp_1' isn't stored"),
        ({"top_p": 2}, "top_p", "top_p must be"),
    ],
)
def test_a_refusal_names_its_cause(post, body, param, words):
    status, answer = post(**body)
    assert (status, answer["error"]["param"]) == (400, param)
    assert words in answer["error"]["message"]


def test_a_failure_in_a_stream_raises_in_the_client(served, responses, script, monkeypatch):
    fail_after_one_step(served, monkeypatch)
    stream = responses.create(model="it", input="Hi", stream=True)
    with pytest.raises(openai.APIError, match="it broke"):
        list(stream)
    fail_after_one_step(served, monkeypatch)
    *_, error, failed = ask(served, "/v1/responses", {"input": "Hi", "stream": True})[1]
    assert [EVENTS.validate_python(it).type for it in (error, failed)] == [
        "error",
        "response.failed",
    ]


def stored(name, previous=None, size=0):
    return StoredResponse(name, previous, " " * size, json.dumps([name]), {f"item {name}": "{}"})


def names_in(store, names):
    return "".join(name for name in names if store.item(f"item {name}"))


@pytest.mark.parametrize("limit", [{"max_responses": 3}, {"max_bytes": 35_000}])
def test_the_store_evicts_the_least_used_and_never_an_ancestor_first(limit):
    store = ResponseStore(**limit)
    for response in (("a", None), ("x", None), ("b", "a"), ("c", "b")):
        store.add(stored(*response, size=10_000))
    assert names_in(store, "abcxy") == "abc"
    store.add(stored("y", size=10_000))
    assert names_in(store, "abcxy") == "aby"
    assert store.history("b") == ["a", {}, "b", {}]
    with pytest.raises(ApiError, match="'c' isn't stored"):
        store.history("c")


def test_a_response_that_is_too_large_to_store_evicts_nothing():
    store = ResponseStore(max_bytes=5000)
    store.add(stored("a"))
    store.add(stored("b", size=5000))
    assert names_in(store, "ab") == "a"


def test_a_chain_is_stored_in_linear_space(served, responses, script, monkeypatch):
    added, usual = [], ResponseStore.add
    monkeypatch.setattr(ResponseStore, "add", lambda store, it: (added.append(it), usual(store, it)))
    previous = None
    for _ in range(6):
        previous = responses.create(model="it", input="Again and again.", previous_response_id=previous).id
    assert script.prompts[-1].count("Again and again.") == 6
    assert added[-1].size_bytes - added[1].size_bytes < len("Again and again.")
