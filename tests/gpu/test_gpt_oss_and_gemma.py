"""gpt-oss and Gemma 4 on a GPU: accuracy past the sliding window, invariance, drafts and the prefix cache."""

import pytest

from kogtune import Engine
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.sampling.sampler import Sampler
from kogtune.engine.speculation.ngram import NgramDrafter
from tests.support.checkpoints import random_ids
from tests.support.drafts import check_drafts, oracle_for, plain_replies
from tests.support.experts import check_accuracy, check_against_the_reference

pytestmark = pytest.mark.gpu

SPLIT = {"split_positions": 64}


@pytest.mark.parametrize(
    ("name", "max_batch", "ranks", "changes"),
    [
        ("gpt-oss", 1, 1, SPLIT),
        ("gemma4", 1, 1, SPLIT),
        ("gemma4", 8, 1, SPLIT | {"protocol": "counter"}),
        ("gemma4-moe", 1, 2, {}),
    ],
)
def test_both_families_meet_the_accuracy_rule(model, loaded, backend, name, max_batch, ranks, changes):
    kernel = loaded(model(name), backend, [0] * ranks, max_batch=max_batch, **changes)
    check_accuracy(kernel, model(name), random_ids(700, 515), 40, "cuda")


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-moe"])
def test_a_batch_is_accurate_and_no_draft_or_neighbour_changes_a_bit(model, loaded, backend, name):
    kernel = loaded(model(name), backend, max_batch=8, speculate="ngram", **SPLIT)
    check_accuracy(kernel, model(name), random_ids(700, 515), 400, "cuda")
    requests = [(random_ids(length, 50), Sampler(200, 1.0, length, logprobs=1)) for length in (1, 40, 1800)]
    expected = [plain_replies(kernel, [request])[0] for request in requests]
    assert plain_replies(kernel, requests) == expected
    for drafter in oracle_for(kernel, requests, expected), NgramDrafter():
        check_drafts(kernel, requests, expected, drafter)


@pytest.mark.parametrize("shape", ["gpt-oss-20b", "gemma-4-26b-a4b"])
def test_two_layers_of_a_real_shape(backend, shape):
    check_against_the_reference(resolve(Options(f"shape:{shape}", None, backend, max_context=512, layers=2)))


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-moe"])
def test_an_engine_drafts_and_goes_on_from_the_prefix_cache_past_the_window(model, backend, name):
    engines = [Engine(model(name), backend=backend, max_batch=8, speculate=it) for it in ("off", "ngram")]
    prompts = [random_ids(length, 20, length) for length in (5, 700)]
    for turn in range(2):
        expected, replies = (it.generate_many(prompts, 300, ignore_end=True) for it in engines)
        assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in expected]
        assert [reply.cached_tokens for reply in replies] == [turn * (len(prompt) - 11) for prompt in prompts]
        prompts = [[*prompt, *reply.token_ids, *range(10)] for prompt, reply in zip(prompts, replies, strict=True)]
