"""The batched kernels on a GPU: the accuracy rule, and that no row's bits depend on the others."""

import random
from dataclasses import replace

import pytest
import torch

from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.sampling.sampler import Sampler
from tests.support import batches
from tests.support.checkpoints import random_ids
from tests.support.rules import rule_for

pytestmark = pytest.mark.gpu

EVERY_KERNEL = [
    ("llama3", 1, {"copies": 2}),
    ("mistral", 1, {"protocol": "counter", "programs": 7}),
    ("qwen2", 1, {"split_positions": 64}),
    ("qwen3", 1, {"programs": 1, "warps": 4, "tile_width": 1024, "copy_kib": 4}),
    ("tiny", 1, {}),
    ("wide", 1, {"programs": 41}),
    ("one-kv-head", 1, {}),
    ("real", 1, {}),
    ("lanes-eight", 1, {"copies": 2, "grouped": True}),
    ("lanes-eight-early", 2, {}),
    ("split-llama", 4, {"collective": "two-shot"}),
]
# Sampling of every kind, replies that outlast the tags' wrap, and contexts from one token to many splits.
REQUESTS = [
    (1, Sampler(700, 1.0, seed=1)),
    (3000, Sampler(300)),
    (60, Sampler(600, 0.8, seed=2, top_k=20, top_p=0.9)),
    (250, Sampler(1)),
    (7, Sampler(280, 1.5, seed=2**63 + 5, min_p=0.05)),
    (1020, Sampler(520, 1.0, seed=4)),
    (500, Sampler(40, 2.0, seed=5, top_p=0.5)),
    (64, Sampler(300, 1.0, seed=6)),
    (2, Sampler(400, 1.0, seed=7)),
    (130, Sampler(90, 1.0, seed=8)),
]


def ids_of(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else None


@pytest.fixture
def batched(model, loaded, backend):
    def load(name, ranks=1, dtype=torch.bfloat16, **changes):
        if backend == "portable" and changes.pop("copy_kib", None):
            changes["tile_width"] = 256  # its narrowest tiles, as these are Hopper's
        return loaded(model(name, dtype), backend, [0] * ranks, max_batch=8, **changes)

    return load


@pytest.mark.parametrize(("name", "ranks", "changes"), EVERY_KERNEL, ids=ids_of)
def test_a_batch_is_accurate_and_each_reply_is_the_one_that_it_gets_alone(model, batched, name, ranks, changes):
    kernel, ids = batched(name, ranks, **changes), random_ids(2203, 50)
    [entry] = batches.prefilled(kernel, [(ids[:1], Sampler(len(ids)))])
    logits, rule = kernel.logits(ids, 0, entry.pages), rule_for(model(name), ids, "cuda")
    rule.check_logits(logits)
    rule.check_logits(logits, start=2100)

    requests = [(random_ids(length, 50), sampler) for length, sampler in REQUESTS]
    entries = batches.prefilled(kernel, requests)
    alone = [batches.run(kernel, [entry])[0] for entry in entries]
    cached = batches.written(kernel, entries[5], len(alone[5]))

    entries = batches.prefilled(kernel, requests, seed=1)
    assert batches.run(kernel, entries[:8]) == alone[:8]
    entries = batches.prefilled(kernel, requests, seed=2)
    assert come_and_go(kernel, entries) == alone
    assert batches.written(kernel, entries[5], len(alone[5])) == cached

    [entry] = batches.prefilled(kernel, requests[5:6], seed=3)
    kernel.replay(TokenRun([entry.token, *alone[5][:-1]], entry.position, entry.pages))
    assert batches.written(kernel, entry, len(alone[5])) == cached


def come_and_go(kernel, entries):
    """Decode random subsets in random rows, pausing or cancelling each launch early. Return each entry's tokens."""
    draws, replies = random.Random(0), [[] for _ in entries]
    while left := [at for at, entry in enumerate(entries) if len(replies[at]) < entry.sampler.max_tokens]:
        chosen, last = draws.sample(left, min(len(left), draws.randint(1, 8))), draws.randint(0, 80)
        steps, kernel.is_paused = kernel.run([batches.after(entries[at], replies[at]) for at in chosen]), False
        for step, outputs in enumerate(steps):
            for entry, token, *_ in outputs:
                replies[chosen[entry]].append(token)
            if step == last:
                draws.choice([kernel.pause, steps.close])()
    return replies


def test_float16_with_ragged_sizes_and_each_rows_own_sampling_and_end_token(model, batched):
    kernel, ids = batched("ragged", dtype=torch.float16), random_ids(300, 70001)
    rule_for(model("ragged", torch.float16), ids, "cuda").check_logits(kernel.logits(ids))
    requests = [([70000 - row], replace(sampler, max_tokens=30)) for row, (_, sampler) in enumerate(REQUESTS[:8])]
    replies = batches.run(kernel, batches.prefilled(kernel, requests))
    for (prompt, sampler), reply in zip(requests, replies, strict=True):
        assert reply == [sampler.choose(row, at) for at, row in enumerate(kernel.logits(prompt + reply[:-1]))]
    ends = [reply[3 * row] for row, reply in enumerate(replies)]
    ending = [(it[0], replace(it[1], end_tokens=frozenset({end}))) for it, end in zip(requests, ends, strict=True)]
    expected = [reply[: reply.index(end) + 1] for reply, end in zip(replies, ends, strict=True)]
    assert batches.run(kernel, batches.prefilled(kernel, ending)) == expected
