"""Tests of docs/smollm2-tools.jinja."""

import json
from functools import partial

import pytest
import transformers

from tests.clients.recipes import TEMPLATE
from tests.support.checkpoints import smollm2_folder

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où?"}


@pytest.fixture(scope="module")
def render():
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2_folder())
    return partial(tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize("messages", [[USER], [SYSTEM, USER, {"role": "assistant", "content": " Here\n"}, USER]])
def test_with_no_tools_the_prompt_is_the_checkpoints_own(render, messages):
    assert render(messages, chat_template=TEMPLATE.read_text()) == render(messages)


def test_each_tools_schema_starts_with_its_type(render):
    def tools(*schemas):
        return [{"type": "function", "function": {"name": "find", "parameters": schema}} for schema in schemas]

    prompt = render([USER], tools({"properties": {}, "type": "object"}, None), chat_template=TEMPLATE.read_text())
    assert f"<tools>{json.dumps(tools({'type': 'object', 'properties': {}}, {'type': 'object'}))}</tools>" in prompt


def test_calls_are_one_list_and_their_results_one_turn(render):
    calls = [{"function": {"name": "find", "arguments": {"city": city}}} for city in ("Nîmes", "<Oslo>")]
    results = [{"role": "tool", "content": content} for content in ("south", "north")]
    messages = [SYSTEM, USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
    tools = [{"type": "function", "function": {"name": name}} for name in ("find", "finish")]
    system, _, called, answered, _ = render(messages, tools, chat_template=TEMPLATE.read_text()).split("<|im_end|>\n")
    assert system.startswith("<|im_start|>system\nBe brief.\n\n")
    assert called == (
        '<|im_start|>assistant\n<tool_call>[{"name": "find", "arguments": {"city": "Nîmes"}}, '
        '{"name": "find", "arguments": {"city": "<Oslo>"}}]</tool_call>'
    )
    assert answered.startswith("<|im_start|>user\nThe function returned: south\nThe function returned: north\n")
    assert answered.endswith("If you must call a function, call finish.")
