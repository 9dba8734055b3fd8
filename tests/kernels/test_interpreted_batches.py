"""The batched kernel in Triton's interpreter: its accuracy, and that no row's bits depend on the others."""

from dataclasses import replace

import pytest
import torch

from kogtune.engine.backends import interpreter
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.sampling.sampler import Sampler
from tests.support import batches, sabotage
from tests.support.checkpoints import Rule, random_ids
from tests.support.markers import slow_case
from tests.support.rules import check_logits

SMALL = {"programs": 3, "tile_rows": 16, "keys_per_thread": 2, "split_positions": 64}  # tiles of 16 keys


@pytest.fixture
def batched(model, in_interpreter):
    """`batched(name, key=value)` returns a portable backend on the CPU, with eight batch rows."""
    return lambda name, **changes: in_interpreter(model(name), max_batch=8, **SMALL | changes)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mini-qwen2", {}),
        ("mini-ragged", {"programs": 2, "tiles_ahead": 3, "protocol": "counter"}),
        slow_case("mini-qwen3", {"programs": 5, "tile_rows": 64}),
        slow_case("mini-llama3", {"programs": 1}),
        slow_case("mini-mistral", {}),
        slow_case("mini-split", {"ranks": 2, "programs": 2}),
        slow_case("mini-split", {"ranks": 2, "programs": 2, "collective": "two-shot"}),
        slow_case("lanes-sample", {"ranks": 2, "programs": 1}),
    ],
)
def test_rows_of_one_sequence_meet_the_accuracy_rule(model, batched, name, changes):
    check_logits(batched(name, **changes), model(name), 10)


@pytest.mark.parametrize("window", [slow_case(None), 40])
def test_a_long_context_meets_the_accuracy_rule_in_float16(edited, in_interpreter, window):
    folder, ids = edited("mini-mistral", sliding_window=window, dtype="float16"), random_ids(132, 32)
    kernel = in_interpreter(folder, max_batch=8, **SMALL)
    [entry] = batches.prefilled(kernel, [(ids, Sampler(1))])
    rule = Rule(folder, ids)
    rule.check_logits(torch.cat([rule.exact[:126], kernel.logits(ids, 126, entry.pages)]), start=126)


def test_a_reply_is_the_same_alone_and_as_others_join_leave_and_are_cancelled(batched, monkeypatch):
    monkeypatch.setattr(interpreter, "interpreter_entry", sabotage.few_tags)
    kernel, steps = batched("mini-shallow", programs=2), len(sabotage.FEW_TAGS) + 1
    requests = [
        (random_ids(62, 32), Sampler(steps, 1.0, seed=1)),  # it gains a page and a split
        ([3], Sampler(2)),
        ([4, 5], Sampler(3, 0.7, seed=2, top_k=5, top_p=0.9)),
    ]
    entries = batches.prefilled(kernel, requests)
    alone = [batches.run(kernel, [entry])[0] for entry in entries]
    cached = batches.written(kernel, entries[0], steps)

    long, greedy, filtered = batches.prefilled(kernel, requests, seed=1)
    ending = replace(filtered, sampler=replace(filtered.sampler, end_tokens=frozenset(alone[2][:1])))
    assert batches.run(kernel, [ending, greedy, long]) == [alone[2][:1], alone[1], alone[0]]

    long, greedy, filtered = batches.prefilled(kernel, requests, seed=2)
    kernel.pause()
    assert batches.run(kernel, [long, greedy]) == [alone[0][:1], alone[1][:1]]
    kernel.is_paused = False
    assert batches.run(kernel, [batches.after(long, alone[0][:1]), filtered]) == [alone[0][1:], alone[2]]
    assert batches.written(kernel, long, steps) == cached

    [long] = batches.prefilled(kernel, requests[:1], seed=3)
    kernel.replay(TokenRun([long.token, *alone[0][:-1]], long.position, long.pages))
    assert batches.written(kernel, long, steps) == cached


def test_rows_of_one_sequence_give_the_bits_of_single_steps(batched):
    kernel, ids = batched("mini-qwen3"), random_ids(16, 32)
    [entry] = batches.prefilled(kernel, [(ids[:14], Sampler(3))])
    kernel.replay(TokenRun(ids[13:], 13, entry.pages))
    together = batches.written(kernel, entry, 3)
    for position in range(13, 16):
        kernel.replay(TokenRun(ids[position : position + 1], position, entry.pages))
    assert batches.written(kernel, entry, 3) == together


@pytest.mark.slow
def test_a_slow_cta_changes_no_bit(model, batched, monkeypatch):
    expected = check_logits(batched("mini-llama2"), model("mini-llama2"), 10)
    monkeypatch.setattr(interpreter, "interpreter_entry", sabotage.one_slow_cta)
    assert torch.equal(check_logits(batched("mini-llama2"), model("mini-llama2"), 10), expected)
