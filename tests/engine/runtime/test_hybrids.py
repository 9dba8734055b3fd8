"""An `Engine` and a server on a model with DeltaNet: snapshots in the prefix cache, and the MTP head's drafts."""

import json
import shutil

import pytest
import transformers

from kogtune import Engine
from kogtune.engine.text.forks import find_forks
from kogtune.engine.text.tokenizer import ByteTokenizer
from tests.support.checkpoints import HYBRID, build, multimodal, random_ids, smollm2_folder
from tests.support.replies import tool
from tests.support.servers import Script, in_a_thread
from tests.support.tool_calls import as_xml

# Like Qwen3.5's, it opens the reply's thoughts, keeps only those after the user's last message, and takes one system
# message.
TEMPLATE = """{%- set last = namespace(user=0) %}
{%- for it in messages %}{% if it.role == "user" %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}
{%- for it in messages %}
{%- if it.role == "system" and not loop.first %}{{ raise_exception("a system message must come first") }}{% endif %}
{{- "<|im_start|>" + it.role + "\\n" }}{{ tools | tojson if loop.first and tools }}
{%- if it.role == "assistant" and loop.index0 > last.user %}
{{- "<think>\\n" + it.reasoning_content + "\\n</think>\\n\\n" }}
{%- endif %}{{ it.content }}
{%- for call in it.tool_calls %}{{ "<tool_call>\\n<function=" + call.function.name + ">\\n" }}
{%- for key, value in call.function.arguments | items %}
{{- "<parameter=" + key + ">\\n" + value + "\\n</parameter>\\n" }}
{%- endfor %}{{ "</function>\\n</tool_call>" }}{% endfor %}{{ "<|im_end|>\\n" }}
{%- endfor %}{{ "<|im_start|>assistant\\n<think>\\n" }}"""
HEADER = "\n<|im_start|>assistant\n<think>\n"
SYSTEM = {"role": "system", "content": "Answer in a few words. " * 15}


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("talker"), transformers.AutoTokenizer.from_pretrained(smollm2_folder())
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template, tokenizer.eos_token = TEMPLATE, "<|endoftext|>"  # as in Qwen3.5's config.json
    tokenizer.save_pretrained(folder)
    return build(folder, multimodal(HYBRID["mini-qwen3.5"] | {"vocab_size": len(tokenizer)}))


def said(role, content):
    return {"role": role, "content": content} | ({"reasoning_content": "Hm."} if role == "assistant" else {})


@pytest.mark.parametrize("max_batch", [1, 4])
def test_an_agent_whose_template_rewrites_its_last_turn_prefills_only_from_that_turn(talker, max_batch):
    engine = Engine(talker, device="cpu", dtype="float32", max_batch=max_batch)
    tokenizer = engine._core.target.tokenizer

    def cached_tokens(messages):
        reply, alone = engine.generate(messages, 6, 0.0), Engine(talker, device="cpu", dtype="float32")
        assert reply.token_ids == alone.generate(messages, 6, 0.0).token_ids
        return reply.cached_tokens

    def before_header(messages):
        return len(tokenizer.encode_chat(messages)) - len(tokenizer.encode(HEADER))

    asked = [SYSTEM, said("user", "Rename the class.")]
    assert cached_tokens(asked) == 0
    messages = asked
    for step in range(12):  # more steps than the pool has slots
        before, messages = messages, [*messages, said("assistant", f"Step {step}."), said("tool", "Done.")]
        assert cached_tokens(messages) == before_header(before)
    assert cached_tokens([*messages, said("assistant", "Renamed."), said("user", "Thanks.")]) == before_header(asked)
    assert cached_tokens([SYSTEM, said("user", "Another chat.")]) == before_header([SYSTEM])


def test_a_plain_prompt_goes_on_from_its_own_end_or_its_replys(model):
    engine, prompt = Engine(model("mini-qwen3.5"), device="cpu", dtype="float32"), random_ids(100, 41)
    first, again = (engine.generate(prompt, 30, 0.0) for _ in range(2))
    assert (first.cached_tokens, again.cached_tokens, again.token_ids) == (0, 99, first.token_ids)
    longer = engine.generate([*prompt, *first.token_ids[:20]], 10, 0.0)
    assert (longer.cached_tokens, longer.token_ids) == (99, first.token_ids[20:])
    assert engine.generate([*prompt, *first.token_ids, 1, 2], 1).cached_tokens == 129
    assert engine.generate(prompt[:80], 1).cached_tokens == 0


@pytest.mark.parametrize(
    ("prompt", "forks"),
    [([1], ()), ([1, 2, 3], (2,)), ([1, 0], (1,)), ([1, 0, 2, 0, 3, 0, 4, 5], (2, 6)), ([0, 1, 0], (1, 2))],
)
def test_a_fork_follows_the_first_and_the_last_turn_but_never_the_last_token(prompt, forks):
    assert find_forks(ByteTokenizer(), prompt, {0}) == forks


@pytest.mark.parametrize(("name", "devices"), [("mini-qwen3.5", ["cpu"]), ("mini-qwen3.5-moe", ["cpu", "cpu"])])
def test_the_mtp_head_saves_steps_and_changes_no_token(model, monkeypatch, name, devices):
    """At a high temperature a token depends mostly on the noise, which the head shares, so it is often right."""
    monkeypatch.setattr("kogtune.engine.speculation.mtp.pass_cost", lambda _: 0.05)  # as in a model of many layers
    plain, drafting = (Engine(model(name), devices=devices, max_batch=2, speculate=it) for it in ("off", "auto"))
    prompts = [random_ids(length, 41) for length in (1, 70)]
    for temperature in (0.0, 20.0):
        expected, replies = (it.generate_many(prompts, 40, temperature, 1) for it in (plain, drafting))
        assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in expected]
    assert all(reply.steps < 30 for reply in replies)


def test_thoughts_and_xml_calls_work_through_the_server_and_images_are_refused(talker, tmp_path, db, monkeypatch):
    output = "It needs a look.\n</think>\n\n" + as_xml("look", {"place": "here"})
    messages = [SYSTEM, said("developer", "Be kind."), said("user", "Go."), said("system", "A reminder.")]
    tools = [tool("look", {"properties": {"place": {"type": "string"}}})]
    asked = {"model": "it", "tools": tools, "messages": messages, "extra_body": {"separate_reasoning": True}}
    with in_a_thread(shutil.copytree(talker, tmp_path / "model"), db) as served:
        script = Script(served, monkeypatch, output + "<|im_end|>and no more")
        [choice] = served.client().chat.completions.create(**asked).choices
        [call] = choice.message.tool_calls
        assert (choice.message.reasoning_content, choice.message.content) == ("It needs a look.", None)
        assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"place": "here"})
        assert "\nBe kind.<|im_end|>" in script.prompts[0] and "<|im_start|>user\nA reminder." in script.prompts[0]

        image = said("user", [{"type": "image_url", "image_url": {"url": "data:,"}}])
        status, answer = served.ask({"messages": [image]}, "/v1/chat/completions")
        assert status == 400 and "'image_url'" in answer["error"]["message"]
