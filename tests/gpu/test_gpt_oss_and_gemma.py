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
def test_a_conversation_goes_on_from_the_prefix_cache_past_the_window(model, backend, name):
    engine, prompt = Engine(model(name), backend=backend, max_batch=8), random_ids(700, 515)
    first = engine.generate(prompt, 300, 1.0, 1, ignore_end=True)
    following = [*prompt, *first.token_ids, *range(10)]
    assert engine.generate(following, 1, ignore_end=True).cached_tokens == len(following) - 11
    assert engine.generate(prompt, 300, 1.0, 1, ignore_end=True).token_ids == first.token_ids
