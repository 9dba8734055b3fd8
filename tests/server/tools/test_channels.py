"""Gemma 4's and gpt-oss's thoughts and calls, through all three protocols and the Python API."""

import json
from types import SimpleNamespace

import pytest
import transformers

from kogtune.engine.runtime.request import make_request
from kogtune.engine.runtime.stream import Stream
from kogtune.engine.sampling.params import SamplingParams
from tests.support.checkpoints import build, sized, smollm2_folder
from tests.support.protocols import CITY, KEY, anthropic_client
from tests.support.replies import tool
from tests.support.servers import Script, in_a_thread
from tests.support.tool_grammars import GEMMA_TAGS, HARMONY_TAGS

# The templates are stand-ins, which lay out a turn as the published ones do.
GEMMA = SimpleNamespace(
    template="""{{ tools | tojson if tools }}{% for it in messages %}\
{% if it.role == "user" %}user: {{ it.content }} model: {% elif it.role == "tool" %}[{{ it.content }}]\
{% else %}<|channel>thought{{ "\n" + it.reasoning_content + "\n" }}<channel|>\
{% for call in it.tool_calls %}<|tool_call>call:{{ call.function.name }}\
{city:<|"|>{{ call.function.arguments.city }}<|"|>}<tool_call|>{% endfor %}{% endif %}{% endfor %}""",
    thoughts="<|channel>thought\nHm.\n<channel|>",
    call='<|tool_call>call:find{city:<|"|>서울<|"|>}<tool_call|>',
    answer="It is warm.",
)
HARMONY = SimpleNamespace(
    template="""{% for it in tools or [] %}{{ "// " + it.function.description }}{% endfor %}{% for it in messages %}\
{% if it.role != "assistant" %}<|start|>{{ it.role }}<|message|>{{ it.content }}<|end|>{% else %}<|start|>assistant\
<|channel|>analysis<|message|>{{ it.thinking }}<|end|>{% set call = it.tool_calls[0].function %}\
<|start|>assistant to=functions.{{ call.name }}<|channel|>commentary json<|message|>{{ call.arguments | tojson }}\
{% endif %}{% endfor %}<|start|>assistant""",
    thoughts="<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
    call=' to=functions.find<|channel|>commentary json<|message|>{"city": "서울"}',
    answer="<|channel|>final<|message|>It is warm.",
)
ASKED = [{"role": "user", "content": "Where?"}]


@pytest.fixture(scope="module", params=[(GEMMA, GEMMA_TAGS), (HARMONY, HARMONY_TAGS)], ids=["gemma", "harmony"])
def family(request, tmp_path_factory):
    (words, tags), folder = request.param, tmp_path_factory.mktemp("channels") / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2_folder())
    tokenizer.add_tokens(list(tags), special_tokens=True)
    tokenizer.chat_template = words.template
    tokenizer.save_pretrained(folder)
    build(folder, sized("llama", 32, 48, 2, 1, vocab=len(tokenizer), max_position_embeddings=2048))
    with in_a_thread(folder, folder.parent / "store.duckdb", api_key=KEY) as served:
        yield SimpleNamespace(served=served, **vars(words))


@pytest.fixture
def script(family, monkeypatch):
    return Script(family.served, monkeypatch, family.thoughts + family.call)


def test_a_chat_completion_splits_the_thoughts_off_and_can_send_them_back(family, script):
    chat, asked = family.served.client(KEY).chat.completions, {"model": "it", "tools": [tool("find", CITY)]}
    [choice] = chat.create(**asked, messages=ASKED).choices
    [call] = choice.message.tool_calls
    assert (choice.message.reasoning_content, choice.finish_reason) == ("Hm.", "tool_calls")
    assert (call.function.name, json.loads(call.function.arguments)) == ("find", {"city": "서울"})

    script.text = family.answer
    messages = [*ASKED, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "20"}]
    assert chat.create(**asked, messages=messages).choices[0].message.content == "It is warm."
    assert script.prompts[1].startswith(script.prompts[0] + family.thoughts + family.call)


def test_thoughts_that_are_left_in_the_content_have_no_channels_name(family, script):
    script.text = family.thoughts + family.answer
    _, reply = family.served.ask(
        {"messages": ASKED, "separate_reasoning": False}, "/v1/chat/completions", {"Authorization": f"Bearer {KEY}"}
    )
    assert reply["choices"][0]["message"]["content"].split() == ["Hm.", "It", "is", "warm."]


def test_a_response_has_a_reasoning_item_and_a_call(family, script):
    tools = [{"type": "function", "name": "find", "parameters": CITY, "strict": False}]
    thought, call = family.served.client(KEY).responses.create(model="it", input=ASKED, tools=tools).output
    assert (thought.type, thought.content[0].text) == ("reasoning", "Hm.")
    assert (call.name, json.loads(call.arguments)) == ("find", {"city": "서울"})


def test_a_streamed_message_has_a_thinking_block_and_a_call(family, script):
    asked = {"model": "it", "max_tokens": 200, "tools": [{"name": "find", "input_schema": CITY}], "messages": ASKED}
    with anthropic_client(family.served).messages.stream(**asked, thinking={"type": "adaptive"}) as stream:
        thought, call = stream.get_final_message().content
    assert (thought.thinking, call.name, call.input) == ("Hm.", "find", {"city": "서울"})


def test_a_python_reply_has_its_thoughts_apart(family, script):
    script.text = family.thoughts + family.answer
    core = family.served.engine.core
    with Stream(core, make_request(core.target, ASKED, None, SamplingParams())) as stream:
        assert "".join(stream) == "It is warm."
        reply = stream.reply()
    assert (reply.reasoning, reply.text) == ("Hm.", "It is warm.")
