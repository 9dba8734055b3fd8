"""The KV cache between requests."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune import Engine
from kogtune.engine.kvcache.prefix_cache import PrefixCache
from kogtune.engine.reference import transformer
from kogtune.engine.runtime.request import make_request
from kogtune.engine.sampling.params import SamplingParams
from kogtune.engine.sampling.sampler import Sampler
from tests.support.checkpoints import random_ids
from tests.support.rules import rule_for


class Ledger:
    """A backend whose cache holds the tokens themselves, and which spoils what follows them."""

    def __init__(self):
        self.cache, self.prefilled = [], 0

    def prefill(self, token_ids, start):
        assert start <= len(self.cache)
        self.cache[start:] = token_ids
        self.prefilled += len(token_ids)

    def decode(self, prompt, sampling, cached):
        assert self.cache[:cached] == prompt[:cached] == prompt[:-1]
        token = prompt[-1]
        del self.cache[cached:]
        for _ in range(sampling.max_tokens):
            self.cache.append(token)
            yield (token := sum(self.cache) % 2)


@pytest.fixture(scope="module")
def target(model):
    return Engine(model("tiny"), "cpu")._target


@given(st.lists(st.tuples(st.integers(0, 40), st.lists(st.integers(0, 1), min_size=1, max_size=6), st.integers(0, 4))))
def test_what_is_reused_is_always_in_the_cache_and_nothing_is_prefilled_twice(target, turns):
    prefix, backend, said = PrefixCache(), Ledger(), []
    for kept, new, read in turns:
        prompt, before = said[:kept] + new, backend.prefilled
        tokens = prefix.decode(backend, make_request(target, prompt, 5, SamplingParams()), prefix.reusable(prompt))
        said = prompt + [next(tokens) for _ in range(read + 1)]
        tokens.close()
        assert backend.prefilled - before <= len(new)


@pytest.mark.parametrize("name", ["llama3", "mistral", "lanes-mini-early"])
def test_every_turn_of_a_conversation_keeps_the_rule(model, device, name):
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
    kernel, rule = engine._backend, rule_for(model(name), ids, "cuda")
    kernel.warm_up()
    assert len(kernel._graphs._graphs) == 7
    cuts = [0, 1, 33, 600, 1900, 1950, 2960]
    for start, end in pairwise(cuts):
        kernel.prefill(ids[start:end], start)
    reply = list(kernel.decode(ids[:2980], Sampler(20), cached=2960))
    rule_for(model(name), ids[:2980] + reply, "cuda").check_greedy(ids[:2980], reply)
    rule.exact, rule.rough = rule.exact[2900:], rule.rough[2900:]
    rule.check_logits(kernel.logits(ids, prefilled=2900))


def test_logits_and_failures_empty_the_cache(model, monkeypatch):
    engine, prompt = Engine(model("tiny"), "cpu"), [1, 2, 3, 4]
    expected = engine.generate(prompt, 5).token_ids
    assert engine.generate(prompt, 5).cached_tokens == 3
    engine.logits([9, 9, 9])
    reply = engine.generate(prompt, 5)
    assert (reply.cached_tokens, reply.token_ids) == (0, expected)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine._backend, "_step", lambda *_: 1 / 0)
        engine.generate(prompt, 5)
    assert engine.generate(prompt, 5).cached_tokens == 0


def test_an_abandoned_prefill_ends_after_its_chunk_and_keeps_it(model, monkeypatch):
    monkeypatch.setattr(transformer, "PREFILL_CHUNK", 8)
    engine, prompt = Engine(model("tiny"), "cpu"), random_ids(40, 50)
    request, prefill = make_request(engine._target, prompt, 5, SamplingParams()), engine._backend.prefill
    with monkeypatch.context() as patch:
        patch.setattr(engine._backend, "prefill", lambda *chunk: (prefill(*chunk), request.abandoned.set()))
        reply = engine._start(request).reply()
    assert (reply.token_ids, reply.finish_reason) == ([], "cancelled")
    assert engine.generate(prompt, 5).cached_tokens == 8
