"""DeltaNet and the MTP head on a GPU: accuracy after thousands of steps, invariance, formats and the head's drafts."""

import pytest
import torch

from kogtune import Engine
from kogtune.engine.backends.batch import BatchEntry
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.reference.accuracy import Yardstick
from kogtune.engine.reference.routing import empty_choices
from kogtune.engine.sampling.sampler import Sampler
from kogtune.engine.speculation.ngram import NgramDrafter
from tests.support import batches, hybrids
from tests.support.checkpoints import Rule, random_ids
from tests.support.drafts import check_drafts, oracle_for, plain_replies
from tests.support.experts import check_accuracy
from tests.support.processors import every_kind

pytestmark = pytest.mark.gpu

DENSE, SPARSE = "qwen3.5", "qwen3.5-moe"


@pytest.mark.parametrize("max_batch", [1, 8])
def test_the_accuracy_rule_holds_at_the_start_and_after_4096_steps(model, loaded, backend, max_batch):
    kernel, ids = loaded(model(DENSE), backend, max_batch=max_batch), random_ids(100 + 4096 + 64, 512)
    batches.prefilled(kernel, [])  # fills the pools with NaN
    kernel.prefill(TokenRun(ids[:100]))
    # With each token known in advance, a sequence still takes one step for each.
    entry = BatchEntry(kernel.own_pages(len(ids)), 100, ids[100], Sampler(4096), known=ids[101:4196])
    assert len(batches.run(kernel, [entry])[0]) == 4096
    rule, later = Rule(model(DENSE), ids, "cuda"), torch.cat(list(kernel.prefill_logits(TokenRun(ids[4196:], 4196))))
    rule.check_logits(torch.cat((rule.exact[:4196], later.cpu())), 4196)

    logits = torch.cat((rule.exact[:100], kernel.logits(ids, 100)))
    rule.check_logits(logits, 4196)
    check_accuracy(kernel, model(DENSE), ids[:64], 0, "cuda")


@pytest.mark.parametrize(("max_batch", "ranks", "changes"), [(1, 1, {"protocol": "counter"}), (8, 2, {})])
def test_experts_and_awkward_sizes_meet_the_accuracy_rule(model, loaded, backend, max_batch, ranks, changes):
    kernel = loaded(model(SPARSE), backend, [0] * ranks, max_batch=max_batch, **changes)
    check_accuracy(kernel, model(SPARSE), random_ids(700, 515), 70, "cuda")


@pytest.mark.parametrize("quantize", ["fp8", "int4"])
def test_two_layers_of_a_real_shape_in_each_format(backend, quantize):
    shape = {"fp8": "shape:qwen3.5-35b-a3b", "int4": "shape:qwen3.5-27b"}[quantize]
    target = resolve(Options(shape, None, backend, max_context=512, layers=2, quantize=quantize))
    kernel, weights = target.load()
    kernel.configure(kernel.default_config(target.placement))
    spec, ids = target.placement.spec, random_ids(200, 515)
    logits = kernel.logits(ids, 140, choices=(choices := empty_choices(spec.dims, len(ids))))
    assert Yardstick.measure(spec, weights, ids, 140, choices).problem(logits) is None


@pytest.mark.parametrize(("name", "ranks"), [(DENSE, 1), (SPARSE, 2)])
def test_no_draft_and_no_neighbour_changes_a_bit(model, loaded, backend, name, ranks):
    kernel = loaded(model(name), backend, [0] * ranks, max_batch=8, speculate="mtp", split_positions=64)
    long = [(random_ids(length, 50), Sampler(200, 1.0, length, logprobs=1)) for length in (1, 40, 1800)]
    kinds = every_kind(kernel.placement.spec.dims.vocab, 60)
    for requests in (long[:1], long, kinds[:3], kinds[3:6], kinds[1:]):
        expected = [plain_replies(kernel, [request])[0] for request in requests]
        assert plain_replies(kernel, requests) == expected
        check_drafts(kernel, requests, expected, oracle_for(kernel, requests, expected))
        check_drafts(kernel, requests, expected, NgramDrafter())

    for requests, depth in ((long[2:], 7), (long[:2], 3), (long, 1)):
        requests = list(map(hybrids.hot, requests))
        made, accepted = hybrids.mtp_drafts(kernel, requests, plain_replies(kernel, requests), depth)
        assert accepted > 0.6 * sum(len(draft) for _, draft in made) > 100

    if name == DENSE:
        hybrids.check_mtp_logits(kernel, model(name), random_ids(700, 512), prefilled=600)
        greedy = [(random_ids(530, 512), Sampler(20))]
        hybrids.check_greedy_drafts(
            model(name), hybrids.mtp_drafts(kernel, greedy, plain_replies(kernel, greedy), 3)[0]
        )


def test_an_engine_drafts_with_the_head_and_goes_on_from_its_snapshots(model, backend):
    plain, drafting = (Engine(model(DENSE), backend=backend, max_batch=8, speculate=it) for it in ("off", "auto"))
    prompts = [random_ids(length, 512, length) for length in (5, 70, 700)]
    for turn in range(2):
        expected, replies = (it.generate_many(prompts, 300, 20.0, 1, ignore_end=True) for it in (plain, drafting))
        assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in expected]
        assert all(reply.steps < 200 for reply in replies)
        assert [reply.cached_tokens for reply in replies] == [turn * (len(prompt) - 11) for prompt in prompts]
        prompts = [[*prompt, *reply.token_ids, *range(10)] for prompt, reply in zip(prompts, replies, strict=True)]
