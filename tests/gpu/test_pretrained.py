"""The whole of SmolLM2-135M-Instruct on a GPU, with real text. It skips unless the checkpoint's files are on disk."""

import json
import os
from pathlib import Path
from unittest.mock import Mock

import pytest
from huggingface_hub import try_to_load_from_cache

from kogtune import Engine
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.reference.accuracy import Yardstick
from kogtune.engine.runtime.request import make_request
from kogtune.engine.sampling.params import SamplingParams
from kogtune.engine.sampling.sampler import Sampler
from tests.support.checkpoints import SMOLLM2, SMOLLM2_FILES, Rule

pytestmark = pytest.mark.gpu

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]


@pytest.fixture(params=[1, 8], ids=["one-row", "batched"])
def engine(folder, backend, request):
    return Engine(folder, backend=backend, max_batch=request.param)


@pytest.fixture(scope="module")
def folder():
    """Return the folder in KOGTUNE_TEST_SMOLLM2, or else the one in Hugging Face's cache. Nothing is downloaded."""
    cached = try_to_load_from_cache(SMOLLM2, "config.json")
    found = os.environ.get("KOGTUNE_TEST_SMOLLM2") or (isinstance(cached, str) and Path(cached).parent)
    if not found or not all(Path(found, name).is_file() for name in SMOLLM2_FILES):
        pytest.skip(f"needs the files of {SMOLLM2}")
    return Path(found)


def test_it_answers_a_question_and_stops(engine):
    reply = engine.generate(QUESTION)
    assert ("Paris" in reply.text, reply.finish_reason) == (True, "stop")


def test_it_fills_in_a_schema_in_one_launch(engine, monkeypatch):
    fields = {"city": {"type": "string", "maxLength": 30}, "is_in_europe": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    launcher = engine._core.backend._launcher
    monkeypatch.setattr(launcher, "start", Mock(wraps=launcher.start))
    reply = engine.generate(QUESTION, schema=schema, presence_penalty=0.1, logprobs=2)
    assert "Paris" in (answer := json.loads(reply.text))["city"]
    assert (list(answer), reply.finish_reason, launcher.start.call_count) == (list(fields), "stop", 1)
    assert [it.id for it in reply.logprobs] == reply.token_ids


def test_it_scores_a_prompt_as_it_scores_a_reply(engine):
    target = engine._core.target
    reply = engine.generate(prompt := target.tokenizer.encode_chat(QUESTION), logprobs=0)
    made, request = [], make_request(target, prompt + reply.token_ids, 1, SamplingParams(prompt_logprobs=0))
    engine._core.scheduler.submit(request, made.append).result()
    scored = made[0].prompt_logprobs[len(prompt) - 1 :]
    assert [it.logprob for it in scored] == pytest.approx([it.logprob for it in reply.logprobs], abs=0.15)


def test_all_30_layers_keep_the_accuracy_rule_through_a_long_reply(engine, folder):
    assert engine._core.target.placement.spec.dims.layers == 30
    prompt = engine._core.target.tokenizer.encode_chat(STORY)
    reply = engine.generate(STORY, 600, ignore_end=True).token_ids  # reaches split-KV and streamed KV
    rule = Rule(folder, prompt + reply, "cuda")
    rule.check_greedy(prompt, reply)
    rule.check_logits(engine.logits(prompt + reply))


@pytest.mark.parametrize(("quantize", "dtype"), [("fp8", "bf16"), ("int4", "bf16"), ("int4", "fp16")])
def test_rounded_weights_keep_the_accuracy_rule_with_real_activations(folder, backend, quantize, dtype):
    target = resolve(Options(folder, backend=backend, dtype=dtype, quantize=quantize))
    kernel, weights = target.load()
    kernel.configure(kernel.default_config(target.placement))
    prompt = target.tokenizer.encode_chat(STORY)
    ids = [*prompt, *kernel.decode(prompt, Sampler(300))]
    assert Yardstick.measure(target.placement.spec, weights, ids, prefilled=0).problem(kernel.logits(ids)) is None
