"""Granite 3.1 1B-A400M, a real mixture of experts, on the CPU. It downloads 2.7 GB, and needs 9 GB of memory."""

import json

import openai
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from kogtune import Engine
from tests.support.experts import check_experts
from tests.support.servers import in_a_thread

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Without a system message, the template writes today's date.
SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}


@pytest.fixture(scope="module")
def folder():
    return snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors", "merges.txt"])


@pytest.fixture(scope="module")
def answered(folder):
    """Return a chat, its prompt's tokens, and the tokens and text of transformers' greedy reply in fp32."""
    chat = [SYSTEM, {"role": "user", "content": "Why is the sky blue? Answer in one sentence."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    reply = model.generate(torch.tensor([prompt]), max_new_tokens=64, do_sample=False)[0, len(prompt) :].tolist()
    return chat, prompt, reply, tokenizer.decode(reply, skip_special_tokens=True)


def test_it_answers_as_transformers_does(folder, answered):
    chat, _, tokens, text = answered
    reply = Engine(folder, "cpu", dtype="float32", max_context=256).generate(chat, max_tokens=64)
    assert (reply.token_ids, reply.text, reply.finish_reason) == (tokens, text, "stop")
    assert "scatter" in text


def test_it_keeps_the_accuracy_rule_for_experts(folder, answered):
    _, prompt, reply, _ = answered
    engine = Engine(folder, "cpu", max_context=256)
    _, choices = check_experts(engine._core.backend, folder, prompt + reply, prefilled=len(prompt) - 1)
    assert len(choices.unique()) == 32


def test_it_calls_a_tool_and_answers_from_the_result(folder, db):
    messages = [SYSTEM, {"role": "user", "content": "What is the weather in Paris?"}]
    asked = {"model": "it", "messages": messages, "temperature": 0, "max_tokens": 64}
    loose, strict = ([{"type": "function", "function": WEATHER | more}] for more in ({}, {"strict": True}))

    with in_a_thread(folder, db, dtype="float32", max_context=512) as served:
        chat = served.client().chat.completions
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in chat.create(**asked, tools=loose, stream=True):
            state.handle_chunk(chunk)
        ways = {"tools": strict}, {"tools": loose, "tool_choice": "required"}, {"tools": loose}
        for completion in (state.get_final_completion(), *(chat.create(**asked, **way) for way in ways)):
            [choice] = completion.choices
            [call] = choice.message.tool_calls
            assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
            assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})

        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}]
        [answer] = chat.create(**asked, tools=loose).choices
        assert (answer.finish_reason, "17" in answer.message.content) == ("stop", True)
