"""Penalties, bias, `min_tokens` and log-probabilities through the scheduler, on the torch backend."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from kogtune import Engine, KogtuneError
from kogtune.engine.errors import ConstraintError
from kogtune.engine.parallel.placement import Placement
from kogtune.engine.runtime.request import make_request
from kogtune.engine.sampling.params import SamplingParams
from kogtune.engine.sampling.processor import LogitsProcessor
from kogtune.engine.sampling.sampler import Sampler
from tests.support.checkpoints import random_ids
from tests.support.processors import Sieve

NAME, PROMPT = "mini-llama3", [5, 9, 5, 2]


@pytest.fixture(scope="module")
def engine(model):
    return Engine(model(NAME), "cpu", dtype="float32", max_batch=2)


@pytest.fixture(scope="module")
def reference(model):
    return AutoModelForCausalLM.from_pretrained(model(NAME), dtype=torch.float32)


def request_for(engine, prompt, count, **params):
    return make_request(engine._core.target, prompt, count, SamplingParams(**{"temperature": 0} | params), True)


def submit(engine, *requests):
    """Return each request's future and its list of tokens."""
    made = [[] for _ in requests]
    runs = engine._core.scheduler.submit_all(zip(requests, (it.append for it in made), strict=True))
    return list(zip(runs, made, strict=True))


def test_each_penalty_follows_its_formula():
    sampler = Sampler(9, presence_penalty=0.5, frequency_penalty=0.25, repetition_penalty=2.0, logit_bias=((4, 3.0),))
    processor = LogitsProcessor(sampler, [0, 1], vocab=6)
    for token in (2, 2, 3, 1, 4):
        processor.advance(token)
    # The prompt counts for repetition alone, and the bias comes before the penalties.
    assert processor(torch.tensor([4.0, -4, 4, -4, 1, 4])).tolist() == [2, -8.75, 1, -8.75, 1.25, 4]


def test_a_repetition_penalty_gives_the_tokens_of_transformers(engine, reference):
    settings = {"max_new_tokens": 30, "do_sample": False, "eos_token_id": None, "repetition_penalty": 1.3}
    expected = reference.generate(torch.tensor([PROMPT]), **settings)[0, len(PROMPT) :].tolist()
    assert engine.generate(PROMPT, 30, repetition_penalty=1.3, ignore_end=True).token_ids == expected
    assert engine.generate(PROMPT, 30, ignore_end=True).token_ids != expected


def test_a_checkpoints_own_penalty_applies_unless_the_request_has_one(engine, edited):
    def tokens(engine, **penalty):
        return engine.generate(PROMPT, 30, ignore_end=True, **penalty).token_ids

    (folder := edited(NAME)).joinpath("generation_config.json").write_text(json.dumps({"repetition_penalty": 1.3}))
    penalised = Engine(folder, "cpu", dtype="float32")
    assert tokens(penalised) == tokens(engine, repetition_penalty=1.3) != tokens(engine)
    assert tokens(penalised, repetition_penalty=1) == tokens(engine)


def test_a_stop_token_ends_the_reply_as_soon_as_min_tokens_allows(engine):
    settings = {"logit_bias": {7: 100}, "stop_token_ids": [7], "ignore_end": True}
    assert engine.generate(PROMPT, 9, **settings).token_ids == [7]
    assert engine.generate(PROMPT, 9, **settings | {"stop_token_ids": np.array([0, 7])}).token_ids == [7]
    reply = engine.generate(PROMPT, 9, min_tokens=4, **settings)
    assert (reply.token_ids.index(7), len(reply.token_ids), reply.finish_reason) == (4, 5, "stop")


def test_a_grammar_that_allows_only_an_end_token_overrules_min_tokens():
    class OnlyThree(Sieve):
        def matcher(self):
            return self

        def fill_mask(self, words):
            words[:] = 1 << 3

    sampler = Sampler(9, 1.0, end_tokens=frozenset([3]), top_p=0.5, min_tokens=5)
    assert sampler.choose(LogitsProcessor(sampler, [0], 8, OnlyThree())(torch.zeros(8)), 0) == 3


def test_logprobs_are_the_models_own_for_the_prompt_and_the_reply(engine, reference, monkeypatch):
    monkeypatch.setattr(engine._core.scheduler._runner.policy, "_chunk", 40)
    prompt = random_ids(90, 32)
    engine.generate(prompt, 1)  # the cache must not spare the prompt from being scored
    sampling = {"temperature": 2, "top_k": 9, "presence_penalty": 2, "logprobs": 3, "prompt_logprobs": 3}
    [(run, made)] = submit(engine, request_for(engine, prompt, 5, **sampling))
    assert run.result().cached_tokens == 0
    assert [len(token.prompt_logprobs) for token in made] == [89, 0, 0, 0, 0]

    ids, found = prompt + [token.id for token in made], [*made[0].prompt_logprobs, *(token.logprobs for token in made)]
    expected = reference(torch.tensor([ids[:-1]])).logits[0].log_softmax(1).detach()
    assert [it.id for it in found] == ids[1:]
    for it, row in zip(found, expected, strict=True):
        assert it.logprob == pytest.approx(row[it.id].item(), abs=1e-4)
        assert dict(it.top) == pytest.approx({int(at): row[at].item() for at in row.topk(3).indices}, abs=1e-4)


def test_logprobs_of_false_are_off_and_of_zero_have_no_alternatives(engine):
    assert not engine.generate(PROMPT, 1, logprobs=False).logprobs
    assert [it.top for it in engine.generate(PROMPT, 1, logprobs=0).logprobs] == [()]


def test_a_preempted_request_keeps_its_penalties_grammar_and_logprobs(engine, model, monkeypatch):
    def replies(engine):
        sampling = {"frequency_penalty": 1, "logprobs": 1, "prompt_logprobs": 1}
        requests = [replace(request_for(engine, [first], 150, **sampling), grammar=Sieve()) for first in (1, 2)]
        return [(run.result() and [(it.id, it.logprobs) for it in made]) for run, made in submit(engine, *requests)]

    expected, pool_pages = replies(engine), Placement.pool_pages.fget
    monkeypatch.setattr(Placement, "pool_pages", property(lambda it: pool_pages(replace(it, max_batch=1))))
    cramped = Engine(model(NAME), "cpu", dtype="float32", max_batch=2, max_context=192)
    assert replies(cramped) == expected
    assert cramped._core.scheduler.stats().preemptions


def test_a_matcher_that_fails_ends_only_its_own_request(engine):
    class Failing(Sieve):
        def matcher(self):
            return Failing()

        @property
        def error(self):
            return "too many states" if len(self.history) > 2 else None

    free = request_for(engine, PROMPT, 9)
    (failed, _), (other, made) = submit(engine, replace(free, grammar=Failing()), free)
    with pytest.raises(ConstraintError, match="too many states"):
        failed.result()
    other.result()
    assert [token.id for token in made] == engine.generate(PROMPT, 9, ignore_end=True).token_ids


@pytest.mark.parametrize(
    "bad",
    [
        {"presence_penalty": 2.5},
        {"frequency_penalty": math.nan},
        {"repetition_penalty": 0},
        {"logit_bias": {1: 101}},
        {"logit_bias": {"1": 1}},
        {"logit_bias": {10**6: 1}},
        {"stop_token_ids": "12"},
        {"stop_token_ids": [-1]},
        {"min_tokens": 10},
        {"min_tokens": 1.5},
        {"logprobs": 21},
    ],
    ids=str,
)
def test_a_bad_parameter_is_refused_by_name(engine, bad):
    with pytest.raises(KogtuneError, match=next(iter(bad))):
        engine.generate(PROMPT, 9, **bad)
