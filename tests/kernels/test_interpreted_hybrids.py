"""DeltaNet, the gated attention, the shared expert and the MTP head in Triton's interpreter."""

import pytest
import torch

from kogtune.engine.backends import interpreter
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.sampling.sampler import Sampler
from tests.support import batches, drafts, hybrids, sabotage
from tests.support.checkpoints import random_ids
from tests.support.experts import check_accuracy
from tests.support.markers import slow_case

SMALL = {"programs": 2, "tile_rows": 32}
DENSE, SPARSE = "mini-qwen3.5", "mini-qwen3.5-moe"


@pytest.mark.parametrize(
    ("name", "max_batch", "changes"),
    [
        (DENSE, 1, {}),
        slow_case(SPARSE, 8, {}),
        slow_case(SPARSE, 1, {"programs": 5, "tile_rows": 4, "protocol": "counter"}),
        slow_case(DENSE, 8, {"programs": 7, "tile_rows": 16, "protocol": "counter"}),  # CTAs with no head
        slow_case(SPARSE, 1, {"ranks": 2}),
        slow_case(DENSE, 8, {"ranks": 2, "programs": 1}),
    ],
)
def test_both_families_meet_the_accuracy_rule(model, in_interpreter, name, max_batch, changes):
    kernel = in_interpreter(model(name), max_batch=max_batch, **SMALL | changes)
    check_accuracy(kernel, model(name), random_ids(5 + max_batch + 3, 41), prefilled=5)


@pytest.mark.slow
def test_a_sequence_may_start_in_the_kernel_and_go_on_in_prefill(model, in_interpreter):
    kernel = in_interpreter(model(DENSE), max_batch=8, **SMALL)
    batches.prefilled(kernel, [])  # fills the pools with NaN
    hybrids.check_prefill_after_decode(kernel, model(DENSE), random_ids(24, 41), decoded=13)


@pytest.mark.slow
def test_a_step_that_is_launched_again_gives_the_same_bits(model, in_interpreter):
    kernel, prompt = in_interpreter(model(DENSE), **SMALL), random_ids(6, 41)
    [entry] = batches.prefilled(kernel, [(prompt, Sampler(1, logprobs=2))])
    assert batches.outputs_of(kernel, [entry]) == batches.outputs_of(kernel, [entry])


@pytest.mark.slow
def test_other_rows_rejected_drafts_and_a_replay_change_no_bit(model, in_interpreter):
    kernel = in_interpreter(model(DENSE), max_batch=8, programs=3, tile_rows=16)
    requests = [(random_ids(4 + 5 * seed, 41, seed), Sampler(7, 1.0, seed, logprobs=1)) for seed in range(2)]
    expected = [drafts.plain_replies(kernel, [request])[0] for request in requests]
    accepted, rejected = drafts.check_drafts(
        kernel, requests, expected, drafts.oracle_for(kernel, requests, expected, 0.6)
    )
    assert accepted and rejected

    [entry], reply = batches.prefilled(kernel, requests[:1]), [token for token, _ in expected[0][0]]
    kernel.replay(TokenRun([entry.token, *reply[:5]], entry.position, entry.pages, entry.state))
    [[last]] = batches.outputs_of(kernel, [batches.after(entry, reply[:6])])
    assert (last.token, last.logprobs) == expected[0][0][6]


@pytest.mark.parametrize("ranks", [1, slow_case(2)])
def test_the_mtp_heads_logits_match_the_oracle(model, in_interpreter, ranks):
    kernel = in_interpreter(model(DENSE), ranks, speculate="mtp", **SMALL | {"programs": 2 // ranks})
    hybrids.check_mtp_logits(kernel, model(DENSE), random_ids(14, 41), prefilled=4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "changes"), [(DENSE, {}), (SPARSE, {"protocol": "counter"})])
def test_the_mtp_head_drafts_inside_the_launch_and_changes_no_bit(model, in_interpreter, name, changes):
    kernel = in_interpreter(model(name), max_batch=2, speculate="mtp", **SMALL | changes)
    greedy = random_ids(6, 41), Sampler(6, logprobs=1)
    requests = [greedy, hybrids.hot((random_ids(9, 41, 1), Sampler(12, logprobs=1)))]
    made, accepted = hybrids.mtp_drafts(kernel, requests, drafts.plain_replies(kernel, requests), depth=3)
    made = [(tokens, draft) for tokens, draft in made if tokens[:6] == greedy[0]]
    assert accepted >= 4
    assert max(len(draft) for _, draft in made) == 3
    hybrids.check_greedy_drafts(model(name), made)


@pytest.mark.slow
def test_a_slow_cta_changes_no_bit_where_the_mixers_alternate(model, in_interpreter, monkeypatch):
    ids, options = random_ids(18, 41), {"speculate": "mtp", "programs": 3, "tile_rows": 16}
    expected = in_interpreter(model(SPARSE), **options).logits(ids)
    monkeypatch.setattr(interpreter, "interpreter_entry", sabotage.one_slow_cta)
    assert torch.equal(in_interpreter(model(SPARSE), **options).logits(ids), expected)
