"""Constraints, forced tools, thoughts and template variables in chat completions."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from kogtune.engine.structured.constraints import Constraint
from kogtune.engine.structured.matcher import CompiledGrammar
from kogtune.engine.text.fragments import Fragment
from kogtune.server import running
from kogtune.server.openai.requests import ChatBody
from kogtune.server.parts import UNREPAIRABLE, Thought
from tests.support.servers import Script, in_a_thread

CHAT = "/v1/chat/completions"
HELLO = {"model": "it", "messages": [{"role": "user", "content": "Hello"}]}
TEMPLATE = """{{ tools | tojson if tools -}}
effort={{ reasoning_effort }} thinking={{ enable_thinking }} style={{ style }}
{% for it in messages %}<|im_start|>{{ it.role }}
{% if it.reasoning_content %}<think>{{ it.reasoning_content }}</think>{% endif %}{{ it.content }}
{%- for call in it.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{{ "<think></think>" if enable_thinking is false }}{% endif %}"""
NO_THOUGHTS = {"reasoning_effort": "none"}
THINKING = "<think>\nLet me see.\n</think>\n\n"


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "서울"]
    is_warm: bool


TOOLS = [openai.pydantic_function_tool(Weather, name=name) for name in ("report", "forecast")]


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    (folder / "template.jinja").write_text(TEMPLATE)
    options = {"chat_template": folder / "template.jinja", "dtype": "float32"}
    with in_a_thread(model("talker"), folder / "store.duckdb", **options) as served:
        yield served


def whole_and_streamed(served, **asked):
    """Return a reply's message, after checking that a stream adds up to the same."""

    def summary(choice):
        message = choice.message
        calls = [(it.function.name, it.function.arguments) for it in message.tool_calls or ()]
        return message.content or "", getattr(message, "reasoning_content", None), calls, choice.finish_reason

    chat, state = served.client().chat.completions, openai.lib.streaming.chat.ChatCompletionStreamState()
    [choice] = chat.create(**HELLO, extra_body=asked).choices
    for chunk in chat.create(**HELLO, extra_body=asked, stream=True):
        state.handle_chunk(chunk)
    assert summary(state.current_completion_snapshot.choices[0]) == summary(choice)
    return choice.message


def test_a_random_model_gives_typed_replies(served):
    reply = served.client().chat.completions.parse(**HELLO, **NO_THOUGHTS, response_format=Weather, n=2, temperature=1)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Weather, Weather]


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"regex": r"\d{3}-[ab]"}, r"\d{3}-[ab]"),
        ({"choice": ["a.b", '"c"'], "json": None, "disable_fallback": False}, r'a\.b|"c"'),
        ({"grammar": 'root ::= "x" [0-9]'}, r"x\d"),
        ({"json": '\ufeff{"type": "boolean"}'}, "true|false"),
    ],
    ids=["regex", "choice", "grammar", "json"],
)
def test_structured_outputs_constrain_a_chat_and_a_completion(served, outputs, pattern):
    assert re.fullmatch(pattern, whole_and_streamed(served, **NO_THOUGHTS, structured_outputs=outputs).content)
    assert re.fullmatch(pattern, served.text({"prompt": "Hello</think>", "structured_outputs": outputs}))


@pytest.mark.parametrize(
    "asked", [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}], ids=str
)
def test_json_object_gives_an_object(served, asked):
    [closing] = served.engine.core.target.tokenizer.encode("}")
    [opening] = served.engine.core.target.tokenizer.encode("{")
    bias = {closing: 100, opening: 50}
    assert whole_and_streamed(served, **NO_THOUGHTS, **asked, logit_bias=bias, max_tokens=9).content == "{}"


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "function": {"name": "forecast"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}},
    ],
    ids=["required", "named", "allowed"],
)
def test_a_random_model_makes_the_call_that_it_must(served, choice):
    message = whole_and_streamed(served, **NO_THOUGHTS, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    [call] = message.tool_calls
    assert call.function.name == "forecast" or choice == "required"
    assert Weather.model_validate_json(call.function.arguments)


@pytest.mark.parametrize(
    ("asked", "field"),
    [
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "date"}}}}, "response_format"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "structured_outputs"),
        ({"tools": [TOOLS[0] | {"function": {"name": "f", "strict": True, "parameters": {"$ref": "#/a"}}}]}, "tools"),
    ],
)
def test_a_bad_constraint_is_a_400_that_names_its_field(served, asked, field):
    status, answer = served.ask(HELLO | asked | {"stream": True, "max_tokens": 1}, CHAT)
    assert (status, answer["error"]["param"]) == (400, field)
    assert answer["error"]["message"].startswith(field)


def test_slow_constraints_hold_up_no_other_request(served, monkeypatch):
    started, let_go, usual = threading.Semaphore(0), threading.Event(), Constraint.regex

    def slow(pattern):
        started.release()
        assert let_go.wait(60)
        return usual(pattern)

    monkeypatch.setattr(Constraint, "regex", slow)
    with ThreadPoolExecutor(3) as pool:
        slow_ones = [
            pool.submit(served.text, {"prompt": "</think>", "structured_outputs": {"regex": "a"}}) for _ in "123"
        ]
        assert all(started.acquire(timeout=60) for _ in slow_ones)
        assert served.ask(HELLO | {"max_tokens": 1}, CHAT)[0] == served.ask(HELLO, "/tokenize")[0] == 200
        let_go.set()
        assert [it.result() for it in slow_ones] == ["a"] * 3


def test_a_constraint_that_fails_in_mid_reply_is_no_fault_of_the_engine(served, monkeypatch):
    class Failing:
        error = None

        def consume(self, token):
            self.error = "too many states"

        def fill_mask(self, words):
            words[:] = -1

    monkeypatch.setattr(CompiledGrammar, "matcher", lambda _grammar: Failing())
    asked = HELLO | {"structured_outputs": {"regex": "a"}, "max_tokens": 5}
    status, answer = served.ask(asked, CHAT)
    assert (status, answer["error"]["param"]) == (400, "structured_outputs")
    assert "too many states" in answer["error"]["message"]
    assert served.ask(None, "/health")[0] == 200


def test_thoughts_stay_in_the_text_unless_the_request_or_the_server_splits_them_off(served, monkeypatch):
    def reply(**asked):
        message = whole_and_streamed(served, **asked)
        return getattr(message, "reasoning_content", "").strip(), message.content

    script = Script(served, monkeypatch, THINKING + "Hi!")
    assert reply() == ("", script.text)
    assert reply(separate_reasoning=True) == ("Let me see.", "Hi!")
    assert reply(include_reasoning=False) == ("", "Hi!")
    monkeypatch.setattr(served.engine.inputs, "_separate_reasoning", True)
    assert reply() == ("Let me see.", "Hi!")
    assert reply(separate_reasoning=False) == ("", script.text)


def test_a_thinking_models_typed_reply_parses_by_default(served, monkeypatch):
    Script(served, monkeypatch, THINKING + '{"city": "서울", "is_warm": true}')
    reply = served.client().chat.completions.parse(**HELLO, response_format=Weather)
    assert reply.choices[0].message.parsed == Weather(city="서울", is_warm=True)
    assert "Let me see." in reply.choices[0].message.reasoning_content
    assert 4 <= reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens - 10


def test_arguments_stream_as_they_are_written_and_a_cut_call_is_never_valid(served, monkeypatch):
    def pieces(**asked):
        chunks = served.ask(HELLO | asked | {"tools": [tool], "stream": True}, CHAT)[1]
        return [
            it["function"]["arguments"] for chunk in chunks for it in chunk["choices"][0]["delta"].get("tool_calls", ())
        ]

    tool, arguments = {"type": "function", "function": {"name": "say"}}, '{"text": "one two three four five"}'
    script = Script(served, monkeypatch, f'<tool_call>{{"name": "say", "arguments": {arguments}}}</tool_call>')
    assert len(whole := pieces()) > 5
    assert "".join(whole) == arguments
    cut = "".join(pieces(max_tokens=len(served.engine.core.target.tokenizer.encode(script.text)) - 3))
    assert cut.endswith(UNREPAIRABLE) and "three" in cut
    assert arguments[:-1].startswith(cut.removesuffix(UNREPAIRABLE))


def prompt_of(served, **asked):
    return served.ask({"tokens": served.ask(HELLO | asked, "/tokenize")[1]["tokens"]}, "/detokenize")[1]["prompt"]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_past_thoughts_reach_the_template(served, field):
    past = {"role": "assistant", "content": "Hi!", field: "Be kind."}
    assert "<think>Be kind.</think>Hi!" in prompt_of(served, messages=[past, *HELLO["messages"]])


def test_the_effort_and_other_variables_reach_the_template(served):
    assert prompt_of(served).startswith("effort= thinking= style=\n")
    assert prompt_of(served, reasoning_effort="none").startswith("effort=none thinking=False")
    assert prompt_of(served, reasoning_effort="high").startswith("effort=high thinking=True")
    variables = {"enable_thinking": False, "style": [1]}
    found = prompt_of(served, reasoning_effort="low", chat_template_kwargs=variables)
    assert found.startswith("effort=low thinking=False style=[1]")


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "conversations", "continue_final_message"])
def test_no_variable_can_be_an_argument_of_transformers(served, name):
    status, answer = served.ask(HELLO | {"chat_template_kwargs": {name: "x"}}, CHAT)
    assert (status, answer["error"]["param"]) == (400, "chat_template_kwargs")


def test_a_final_message_is_continued(served, monkeypatch):
    script, begun = Script(served, monkeypatch, " there"), {"role": "assistant", "content": "Hello"}
    asked = {"messages": [*HELLO["messages"], begun], "continue_final_message": True, "add_generation_prompt": False}
    assert whole_and_streamed(served, **asked).content == " there"
    assert script.prompts[-1].endswith("<|im_start|>assistant\nHello")
    assert prompt_of(served, **asked) == script.prompts[-1]


def test_serve_takes_a_template_and_the_flag_for_thoughts(model, tmp_path, kogtune, monkeypatch):
    engines, template = [], tmp_path / "template.jinja"
    template.write_text(TEMPLATE)
    monkeypatch.setattr(running.Server, "run_on", lambda server, *_: engines.append(server._engine))
    monkeypatch.setattr("sys.setswitchinterval", lambda _seconds: None)
    flags = "--device", "cpu", "--port", 0, "--chat-template", template, "--separate-reasoning"
    assert kogtune("serve", model("talker"), *flags).exit_code == 0
    [choice] = engines[0].inputs.choices(ChatBody.parse(json.dumps({"messages": HELLO["messages"]}).encode()))
    assert choice.parser.push([Fragment("<think>Hm")]) == [Thought("Hm")]
    engines[0].close()
