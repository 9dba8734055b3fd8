"""`speculate` through the engine and the server, on the torch backend, and the draft models that are refused."""

import json
import math
import shutil
from dataclasses import replace

import pytest

from kogtune import Engine, KogtuneError
from kogtune.engine.loader.memory import needed_bytes
from kogtune.engine.loader.target import Options, resolve
from tests.support.checkpoints import build, random_ids, sized
from tests.support.servers import in_a_process

FEW = {
    "logit_bias": {1: 30.0, 2: 30.0},
    "temperature": 2.0,
    "seed": 1,
}  # a reply of two tokens, so n-grams are often right
SCHEMA = {"type": "object", "properties": {"the answer to the question": {"type": "boolean"}}}
SCHEMA |= {"required": list(SCHEMA["properties"]), "additionalProperties": False}


def visible(reply):
    return reply.text, reply.token_ids, reply.finish_reason, reply.logprobs


def engines(folder, speculate, **options):
    return (Engine(folder, "cpu", speculate=it, **options) for it in ("off", speculate))


@pytest.mark.parametrize("speculate", ["auto", "mini-llama2"])
def test_every_kind_of_reply_is_the_same_in_fewer_steps(model, speculate):
    draft = speculate if speculate == "auto" else model(speculate)
    plain, drafting = engines(model("mini-qwen2"), draft, max_batch=3)
    prompts = [random_ids(length, 96) for length in (1, 50, 60)]
    for options in (
        {},
        {"temperature": 1.0, "seed": 2, "top_p": 0.8, "logprobs": 2},
        FEW | {"frequency_penalty": 0.05},
        FEW | {"stop_token_ids": [2], "min_tokens": 9},
    ):
        expected, replies = (it.generate_many(prompts, 30, **options) for it in (plain, drafting))
        assert list(map(visible, replies)) == list(map(visible, expected))
        assert [(it.steps, it.drafted_tokens) for it in expected] == [(len(it.token_ids), 0) for it in expected]
        assert all(0 <= len(it.token_ids) - it.steps <= it.drafted_tokens for it in replies)
        assert sum(it.drafted_tokens for it in replies)


def test_forced_text_is_drafted_and_a_stop_string_ends_a_reply_inside_a_draft(model):
    plain, drafting = engines(model("talker"), "ngram")
    words = plain._core.target.tokenizer.encode('{"the answer to the question":')
    options = {"schema": SCHEMA, "logit_bias": dict.fromkeys(words, 50.0)}  # so that it spells them as usual
    for stop in (None, " to"):
        expected, reply = (it.generate("Is it?", 30, stop=stop, **options) for it in (plain, drafting))
        assert visible(reply) == visible(expected)
        assert reply.steps < expected.steps == len(reply.token_ids)


def test_a_model_that_drafts_for_itself_is_always_right_even_from_the_prefix_cache(model):
    """Any position that the draft model missed, or any noise but the model's own, would make it wrong."""
    engine = Engine(model("mini-qwen2"), "cpu", dtype="float32", speculate=model("mini-qwen2"))
    cache = engine._core.scheduler._speculator.drafter._backend._model.ranks[0].cache
    cache.keys.fill_(math.nan)
    prompt = random_ids(50, 96)
    for turn in range(3):
        reply = engine.generate(prompt, 25, 1.0, turn, top_k=20, ignore_end=True)
        assert reply.drafted_tokens == 25 - reply.steps > 18
        assert bool(reply.cached_tokens) == bool(turn)
        prompt += [*reply.token_ids, 5]


def test_a_draft_model_may_pad_the_vocabulary_to_another_size(model, tmp_path):
    vocab = json.loads((model("talker") / "config.json").read_text())["vocab_size"]
    wider = build(shutil.copytree(model("talker"), tmp_path / "wider"), sized("llama", 32, 48, 2, 1, vocab=3 * vocab))
    for target, draft in ((wider, model("talker")), (model("talker"), wider)):
        plain, drafting = engines(target, draft, max_context=64)
        assert visible(drafting.generate("Hi", 20, 1.0, 1)) == visible(plain.generate("Hi", 20, 1.0, 1))


def test_a_draft_models_weights_and_pages_count_against_the_memory():
    plain, paired = (
        resolve(Options("shape:qwen3-8b", "cpu", max_context=4096, speculate=it), check_memory=False).placement
        for it in ("ngram", "shape:qwen3-0.6b")
    )
    assert paired.draft.pool_pages == paired.pool_pages
    added = needed_bytes(paired, 0, 4096) - needed_bytes(plain, 0, 4096)
    assert added > paired.draft.spec.weight_bytes + 4096 * 2 * 28 * 8 * 128 * 2
    assert replace(paired, max_batch=8, max_pool_pages=100).draft.pool_pages == 100


def test_a_tokenizer_that_differs_is_refused_by_name(model, edited):
    other = edited("talker")
    file = json.loads((other / "tokenizer.json").read_text())
    vocab = file["model"]["vocab"]
    vocab["the"], vocab["and"] = vocab["and"], vocab["the"]
    (other / "tokenizer.json").write_text(json.dumps(file))
    with pytest.raises(
        KogtuneError, match=r"edited can't draft for .*talker.* tokenizer differs: its token \d+ is '(the|and)'"
    ):
        Engine(model("talker"), "cpu", speculate=other)


@pytest.mark.parametrize(
    ("name", "speculate", "words"),
    [
        ("mini-llama2", "mini-shallow", "its tokenizer differs: it has 32 tokens, not 96"),
        ("talker", "mini-llama2", "its tokenizer differs: .*mini-llama2.* has none"),
        ("mini-mistral", "mini-llama2", "sliding windows"),
        ("mini-llama2", "mtp", "MTP head"),
        ("mini-llama2", "./ngrams", "speculate takes off, auto, ngram, mtp or a draft model, and './ngrams'"),
        ("mini-llama2", True, "speculate must be .* not True"),
        ("mini-llama2", "", "speculate must be .* not ''"),
    ],
)
def test_what_cant_draft_is_refused(model, name, speculate, words):
    with pytest.raises(KogtuneError, match=words):
        Engine(model(name), "cpu", speculate=model(speculate) if str(speculate).startswith("mini") else speculate)


def test_generate_reports_its_steps(kogtune_json, model):
    arguments = "generate", model("talker"), "Hi", "--max-tokens", 12, "--device", "cpu"
    plain, reply = kogtune_json(*arguments), kogtune_json(*arguments, "--speculate", model("talker"))
    assert (reply["token_ids"], plain["steps"]) == (plain["token_ids"], 12)
    assert reply["steps"] < 6


def test_the_server_drafts_by_default_and_counts_what_it_accepts(model):
    with in_a_process(model("talker"), "--device", "cpu") as served:
        _, answer = served.ask({"prompt": "Hi", "max_tokens": 40, "logit_bias": {"100": 100}})
        figures = answer["kogtune"]
        assert (figures["speculate"], figures["steps"] < 15) == ("auto", True)
        counted = [served.metric(f"kogtune_{it}_total") for it in ("decode_steps", "drafted_tokens", "accepted_tokens")]
        assert counted == [figures["steps"], figures["drafted_tokens"], 40 - figures["steps"]]
