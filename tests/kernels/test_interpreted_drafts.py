"""Drafts in Triton's interpreter: a reply and its cache have the same bits with them and without."""

import random

import pytest

from kogtune.engine.sampling.sampler import Sampler
from kogtune.engine.speculation.ngram import NgramDrafter
from tests.support.checkpoints import random_ids
from tests.support.drafts import Script, check_drafts, check_lookups, oracle_for, plain_replies
from tests.support.markers import slow_case
from tests.support.processors import every_kind

SMALL = {"programs": 2, "tile_rows": 16, "keys_per_thread": 2, "split_positions": 64}
FEW = (1, 30.0), (2, 30.0)  # a bias that keeps a reply among two tokens, so that n-grams are often right


def repetitive(length):
    return random.Random(length).choices([1, 2], k=length)


def test_the_kernel_drafts_as_the_host_does_and_rows_wake_and_rest(model, in_interpreter):
    kernel = in_interpreter(model("mini-shallow"), max_batch=8, **SMALL)
    request = repetitive(58), Sampler(12, 2.0, seed=3, logit_bias=FEW, frequency_penalty=0.1, logprobs=1)
    [expected] = plain_replies(kernel, [request])
    drafts = check_lookups(kernel, request, expected, [1, 5, 6, 6, 7, 7, 8])
    assert len(drafts) < 12
    assert len({len(draft.tokens) for draft in drafts}) > 2


def test_forced_tokens_are_drafts_and_a_fork_that_fails_changes_nothing(model, in_interpreter):
    kernel = in_interpreter(model("mini-shallow"), max_batch=8, **SMALL | {"programs": 1})
    request = [3], Sampler(7), Script(tuple(range(10, 20)), fragile=14)
    [expected] = plain_replies(kernel, [request])
    drafts = check_lookups(kernel, request, expected, [16] * 7)
    assert [draft.tokens for draft in drafts] == [(), [], [12, 13, 14, 15], [15]]


@pytest.mark.parametrize(
    ("name", "kinds", "changes"),
    [
        ("mini-shallow", [1], {}),
        slow_case("mini-ragged", [0, 2, 3], {"programs": 3, "protocol": "counter"}),
        slow_case("mini-split", [4, 5], {"ranks": 2}),
        slow_case("mini-qwen3-moe", [6, 7], {}),
        slow_case("mini-gemma4", [1], {}),
        slow_case("lanes-sample", [0], {"programs": 1}),
    ],
)
def test_given_drafts_change_no_kind_of_request(model, in_interpreter, name, kinds, changes):
    kernel = in_interpreter(model(name), max_batch=8, **SMALL | changes)
    requests = [every_kind(kernel.placement.spec.dims.vocab, 7)[kind] for kind in kinds]
    expected = plain_replies(kernel, requests)
    accepted, rejected = check_drafts(kernel, requests, expected, oracle_for(kernel, requests, expected, 0.7))
    assert accepted
    assert rejected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks"), [("mini-shallow", 1), ("mini-split", 2), ("mini-qwen3-moe", 1), ("mini-gpt-oss", 1)]
)
def test_a_batch_drafts_by_ngrams_inside_the_launch(model, in_interpreter, name, ranks):
    kernel = in_interpreter(model(name), ranks, max_batch=8, **SMALL)
    requests = [(repetitive(20 + seed), Sampler(12, 2.0, seed, logit_bias=FEW, top_k=2 * seed)) for seed in range(3)]
    accepted, rejected = check_drafts(kernel, requests, plain_replies(kernel, requests), NgramDrafter())
    assert accepted
    assert rejected


@pytest.mark.parametrize("window", [slow_case(None), 40])
def test_rows_that_share_a_read_of_the_cache_cross_a_page_a_split_and_a_window(edited, in_interpreter, window):
    folder = edited("mini-mistral", sliding_window=window)
    kernel = in_interpreter(folder, max_batch=8, **SMALL | {"programs": 3})
    [attention] = kernel._build.plan.attentions
    assert (attention.shared_rows > 1, attention.sharing_splits) == (True, 2)
    requests = [(random_ids(124, 32), Sampler(8, 1.0))]
    expected = plain_replies(kernel, requests)
    assert check_drafts(kernel, requests, expected, oracle_for(kernel, requests, expected, 1.0)) == (5, 0)
