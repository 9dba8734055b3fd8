"""Tests that compare the torch backend with transformers."""

import pytest
import torch
import transformers

from kogtune import Engine
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.parallel.placement import Placement
from kogtune.engine.reference.accuracy import Yardstick
from tests.support.checkpoints import MODELS, Rule, random_ids, relative_error, smollm2_folder, transformers_logits

SMALL = [name for name in MODELS if name != "wide"]


@pytest.mark.parametrize("name", SMALL)
def test_float32_logits_match(model, name, device):
    ids = random_ids(70, MODELS[name]["vocab_size"])
    logits = Engine(model(name), device, dtype="float32").logits(ids)
    assert relative_error(logits, transformers_logits(model(name), ids, torch.float32)) < 2e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", SMALL)
def test_16_bit_logits_meet_the_accuracy_rule(model, name, dtype):
    folder, ids = model(name, dtype), random_ids(40, MODELS[name]["vocab_size"])
    Rule(folder, ids).check_logits(Engine(folder, "cpu").logits(ids))


@pytest.mark.parametrize("name", SMALL)
def test_greedy_tokens_match_after_a_chunked_prefill(model, name, monkeypatch):
    monkeypatch.setattr(Placement, "prefill_chunk", 32)
    prompt = random_ids(98, MODELS[name]["vocab_size"])
    reply = Engine(model(name), "cpu", dtype="float32").generate(prompt, 12).token_ids
    assert reply == transformers_logits(model(name), prompt + reply, torch.float32)[97:-1].argmax(1).tolist()


def test_smollm2_in_float32_gives_transformers_tokens():
    folder, messages = smollm2_folder(), [{"role": "user", "content": "Name three rivers in Europe."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = theirs.generate(**prompt, max_new_tokens=40, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    reply = Engine(folder, "cpu", dtype="float32").generate(messages, 40)
    assert reply.token_ids == expected.tolist()
    assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_real_weights_meet_the_accuracy_rule(model):
    ids = random_ids(60, 4096)
    Rule(model("real"), ids).check_logits(Engine(model("real"), "cpu").logits(ids))


def test_the_tuners_accuracy_check_is_as_strict_as_the_one_against_transformers(model):
    target, ids = resolve(Options(model("qwen3"), "cpu")), random_ids(40, 512)
    yardstick, rule = Yardstick.measure(target.placement.spec, target.load()[1], ids, 0), Rule(model("qwen3"), ids)
    assert yardstick.allowed_error == pytest.approx(1.1 * relative_error(rule.rough, rule.exact), rel=0.05)
    assert yardstick.problem(rule.exact) is None
    assert "off by" in yardstick.problem(rule.exact.roll(1, 0))
    assert "off by nan" in yardstick.problem(rule.exact * float("nan"))
