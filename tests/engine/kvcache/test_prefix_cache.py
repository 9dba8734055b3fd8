"""Reuse of the KV cache between requests, on real backends. tests/engine/runtime covers the bookkeeping."""

from itertools import pairwise

import pytest

from kogtune import Engine
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.sampling.sampler import Sampler
from tests.support.checkpoints import random_ids
from tests.support.rules import rule_for


@pytest.mark.parametrize("name", ["llama3", "mistral", "lanes-mini-early"])
def test_every_turn_of_a_conversation_meets_the_accuracy_rule(model, device, name):
    engine, said = Engine(model(name), device), []
    for turn, (new, kept) in enumerate([(70, 0), (1, 76), (40, 83), (5, 50), (0, 20)]):
        prompt = said[:kept] + random_ids(new, 32, turn)
        reply = engine.generate(prompt, 6, ignore_end=True)
        assert min(kept, len(prompt), len(said)) - 1 <= reply.cached_tokens <= kept + 1
        said = prompt + reply.token_ids
        rule_for(model(name), said, device).check_greedy(prompt, reply.token_ids)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama3", "mistral", "qwen2", "qwen3", "ragged"])
def test_graphs_prefill_any_length_at_any_position_up_to_the_caches_end(model, name):
    engine, ids = Engine(model(name), max_context=3000), random_ids(3000, 500)
    kernel, rule = engine._core.backend, rule_for(model(name), ids, "cuda")
    kernel.warm_up()
    assert len(kernel._graphs._graphs) == 7
    cuts = [0, 1, 33, 600, 1900, 1950, 2960]
    for start, end in pairwise(cuts):
        kernel.prefill(TokenRun(ids[start:end], start))
    reply = list(kernel.decode(ids[:2980], Sampler(20), cached=2960))
    rule_for(model(name), ids[:2980] + reply, "cuda").check_greedy(ids[:2980], reply)
    rule.exact, rule.rough = rule.exact[2900:], rule.rough[2900:]
    rule.check_logits(kernel.logits(ids, prefilled=2900))


def test_logits_leave_the_cache_alone_and_a_failed_launch_empties_it(model, monkeypatch):
    engine, prompt = Engine(model("tiny"), "cpu"), [1, 2, 3, 4]
    expected = engine.generate(prompt, 5).token_ids
    assert engine.generate(prompt, 5).cached_tokens == 3
    engine.logits([9, 9, 9])
    reply = engine.generate(prompt, 5)
    assert (reply.cached_tokens, reply.token_ids) == (3, expected)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine._core.backend, "_step", lambda *_: 1 / 0)
        engine.generate(prompt, 5)
    assert engine.generate(prompt, 5).cached_tokens == 0
