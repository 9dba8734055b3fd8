"""The official client, against real servers."""

import json
import shutil
import signal
import subprocess

import openai
import pytest

from tests.support.checkpoints import smollm2_folder
from tests.support.servers import Script, in_a_process, in_a_thread

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
SECRET = "a private matter"


@pytest.mark.filterwarnings("ignore:deprecated")  # the client warns that completions are deprecated
def test_smollm2_from_the_command_line_to_a_signal(monkeypatch):
    """This is one long test, because the server is slow to start."""
    monkeypatch.setenv("KOGTUNE_API_KEY", "sesame")
    arguments = smollm2_folder(), "--dtype", "float32", "--max-context", 256, "--device", "cpu"
    with in_a_process(*arguments, "--name", "smol", "--name", "small", stderr=subprocess.PIPE) as served:
        client = served.client("sesame")
        assert served.url.startswith("http://127.0.0.1:")
        assert [model.id for model in client.models.list()] == [client.models.retrieve("smol").id, "small"]
        statuses = [served.ask({"prompt": SECRET}, "/tokenize", {"x-api-key": it})[0] for it in ("sesame", "guess", "")]
        assert statuses == [200, 401, 401]
        check_chat(client)
        check_completion(client)
        check_errors(client)
        with pytest.raises(openai.AuthenticationError):
            served.client("guess").chat.completions.create(model="smol", messages=FRANCE)
        served.process.send_signal(signal.SIGTERM)
        logged = "".join(served.process.communicate(timeout=30))
    assert not any(text in logged for text in (SECRET, "France", "sesame", "Traceback"))


def check_chat(client):
    whole = client.chat.completions.create(model="smol", messages=FRANCE)
    [choice], usage = whole.choices, whole.usage
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert "Paris" in choice.message.content
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens > usage.prompt_tokens > 0

    parts = [{"role": "user", "content": [{"type": "text", "text": FRANCE[0]["content"]}]}]
    with client.chat.completions.stream(model="smol", messages=parts, stream_options={"include_usage": True}) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        streamed = stream.get_final_completion()
    assert len(pieces) > 3
    assert "".join(pieces) == streamed.choices[0].message.content == choice.message.content
    assert (streamed.choices[0].finish_reason, streamed.usage.total_tokens) == ("stop", usage.total_tokens)

    later = [*FRANCE, choice.message.model_dump(), {"role": "user", "content": "And of Spain?"}]
    turn = client.chat.completions.create(model="smol", messages=later, max_completion_tokens=2, n=1, user="me")
    assert (turn.choices[0].finish_reason, turn.usage.completion_tokens) == ("length", 2)
    assert turn.usage.prompt_tokens_details.cached_tokens == usage.total_tokens - 1


def check_completion(client):
    def complete(**more):
        return client.completions.create(model="smol", prompt="1, 2, 3,", max_tokens=8, **more)

    assert complete().choices[0].text.startswith(" 4, 5")
    stopped = complete(stop="4, 5").choices[0]
    assert (stopped.text, stopped.finish_reason) == (" ", "stop")
    sampling = {"temperature": 2, "top_p": 0.95, "seed": 5, "extra_body": {"top_k": 500, "min_p": 0.0001}}
    sampled = "".join(chunk.choices[0].text for chunk in complete(stream=True, **sampling))
    assert sampled == complete(**sampling).choices[0].text != complete(**sampling | {"seed": 6}).choices[0].text


def check_errors(client):
    def refusal(kind=openai.BadRequestError, **changes):
        with pytest.raises(kind) as caught:
            usual = {"model": "smol", "messages": [{"role": "user", "content": SECRET}]}
            client.chat.completions.create(**usual | changes)
        return caught.value

    assert refusal(openai.NotFoundError, model="gpt-4").code == "model_not_found"
    assert refusal(presence_penalty=3, stream=True).param == "presence_penalty"
    assert refusal(messages=[{"role": "user", "content": SECRET * 200}]).code == "context_length_exceeded"
    assert "top_p must be" in refusal(top_p=2).message
    assert refusal(tools=[{"type": "function", "function": {"name": "f"}}]).param == "tools"  # its template has none


# The calls are models' output as their makers publish it: in Qwen2.5's guide to function calling, and in Meta's
# description of Llama 3.1's prompt format. The Mistral calls are Qwen's, rewritten in Mistral's format.
# The templates are stand-ins, with only the markers that identify each family's format.
QWEN_OUTPUT = """<tool_call>
{"name": "get_current_temperature", "arguments": {"location": "San Francisco, CA, USA"}}
</tool_call>
<tool_call>
{"name": "get_temperature_date", "arguments": {"location": "San Francisco, CA, USA", "date": "2024-10-01"}}
</tool_call>"""
QWEN_CALLS = [
    ("get_current_temperature", {"location": "San Francisco, CA, USA"}),
    ("get_temperature_date", {"location": "San Francisco, CA, USA", "date": "2024-10-01"}),
]
LLAMA_OUTPUT = """<|python_tag|>{
    "type": "function",
    "name": "trending_songs",
    "parameters": {
        "n": "10",
        "genre": "all"
    }
}"""
LLAMA_CALLS = [("trending_songs", {"n": "10", "genre": "all"})]
MISTRAL_OUTPUT = "[TOOL_CALLS] " + json.dumps([{"name": name, "arguments": it} for name, it in QWEN_CALLS])
TEMPLATE = """{{ tools | tojson if tools }}{{ "No thoughts." if enable_thinking is false }}
{% for it in messages %}{{ it.role }}: {{ it.content }}
{% for call in it.tool_calls %}MARK {{ call.function.arguments | tojson }}{% endfor %}
{% endfor %}"""


@pytest.mark.parametrize(
    ("mark", "output", "calls"),
    [
        ("<tool_call>", QWEN_OUTPUT, QWEN_CALLS),
        ("ipython", LLAMA_OUTPUT, LLAMA_CALLS),
        ("[TOOL_CALLS]", MISTRAL_OUTPUT, QWEN_CALLS),
    ],
    ids=["qwen", "llama3", "mistral"],
)
def test_a_round_trip_with_tools(model, tmp_path, db, monkeypatch, mark, output, calls):
    folder = shutil.copytree(model("talker"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("MARK", mark))
    tools = [
        {"type": "function", "function": {"name": name, "description": "날씨", "strict": True}} for name, _ in calls
    ]
    asked = {"model": "it", "tools": tools, "messages": [{"role": "developer", "content": "Be brief."}, *FRANCE]}

    def called(choice):
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
        return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]

    with in_a_thread(folder, db) as served:
        chat, script = served.client().chat.completions, Script(served, monkeypatch, output)
        [choice] = chat.create(**asked).choices
        assert called(choice) == calls
        assert script.prompts[-1].startswith(json.dumps(tools, ensure_ascii=False) + "\nsystem: Be brief.")
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in chat.create(**asked, stream=True):
            state.handle_chunk(chunk)
        assert called(state.get_final_completion().choices[0]) == calls
        assert called(chat.create(**asked, parallel_tool_calls=False).choices[0]) == calls[:1]
        [cut] = chat.create(**asked, max_tokens=9).choices
        assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
        assert cut.message.content in output
        assert chat.create(**asked, tool_choice="none").choices[0].message.tool_calls is None
        assert "날씨" not in script.prompts[-1]

        script.text = "It is 26.1°C."
        results = [{"role": "tool", "tool_call_id": call.id, "content": "26.1"} for call in choice.message.tool_calls]
        asked["messages"] += [choice.message, *results]
        [answer] = chat.create(**asked, extra_body={"chat_template_kwargs": {"enable_thinking": False}}).choices
        assert (answer.message.content, answer.finish_reason) == (script.text, "stop")
        assert (
            len({result["tool_call_id"] for result in results}) == script.prompts[-1].count("tool: 26.1") == len(calls)
        )
        assert all(f"{mark} {json.dumps(arguments)}" in script.prompts[-1] for _, arguments in calls)
        assert "No thoughts." in script.prompts[-1]

        broken = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{oops"}}
        asked["messages"] += [{"role": "assistant", "tool_calls": [broken]}, results[0] | {"tool_call_id": "1"}]
        assert chat.create(**asked).choices[0].message.content == script.text
        assert "{oops" in script.prompts[-1]
