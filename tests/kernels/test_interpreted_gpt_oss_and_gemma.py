"""gpt-oss and Gemma 4 in Triton's interpreter. Every input is longer than the sliding window."""

import pytest
import torch

from kogtune.engine.backends import interpreter
from tests.support import routers, sabotage
from tests.support.checkpoints import random_ids
from tests.support.experts import check_accuracy
from tests.support.markers import slow_case

SMALL = {"programs": 2, "tile_rows": 32}
SPLIT = {"programs": 8, "tile_rows": 16, "split_positions": 64}


@pytest.mark.parametrize(
    ("name", "max_batch", "prefilled", "changes"),
    [
        ("mini-gpt-oss", 1, 5, {}),
        ("mini-gemma4-moe", 8, 5, {}),
        slow_case("mini-gpt-oss", 8, 5, {}),
        slow_case("mini-gpt-oss", 1, 70, SPLIT),  # a sink counts once, whatever the splits
        slow_case("mini-gpt-oss", 8, 70, SPLIT),
        slow_case("mini-gpt-oss", 8, 5, {"ranks": 4, "programs": 1}),
        slow_case("mini-gpt-oss-bf16", 1, 5, {"ranks": 2}),
        slow_case("mini-gemma4", 1, 70, SPLIT),
        slow_case("mini-gemma4", 8, 70, SPLIT | {"protocol": "counter"}),
        slow_case("mini-gemma4", 8, 5, {"ranks": 2, "collective": "two-shot"}),
        slow_case("mini-gemma4-moe", 1, 5, {"programs": 5, "tile_rows": 4, "protocol": "counter"}),
        slow_case("mini-gemma4-moe", 1, 5, {"ranks": 4, "programs": 1}),
        slow_case("wide-heads", 1, 20, {}),
        slow_case("wide-heads", 8, 20, {}),
    ],
)
def test_both_families_meet_the_accuracy_rule(model, in_interpreter, name, max_batch, prefilled, changes):
    kernel = in_interpreter(model(name), max_batch=max_batch, **SMALL | changes)
    check_accuracy(kernel, model(name), random_ids(prefilled + max(max_batch, 5), 41), prefilled)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mini-gpt-oss", "mini-gemma4-moe"])
def test_a_reply_is_the_same_beside_any_other(model, in_interpreter, name):
    routers.check_invariance(in_interpreter(model(name), max_batch=8, **SMALL), count=3, steps=3)


@pytest.mark.slow
@pytest.mark.parametrize("max_batch", [1, 8])
def test_a_slow_cta_changes_no_bit_of_a_normed_branch(model, in_interpreter, monkeypatch, max_batch):
    options, ids = {"max_batch": max_batch, "programs": 3, "tile_rows": 16}, random_ids(2 + max_batch, 41)
    expected = in_interpreter(model("mini-gemma4-moe"), **options).logits(ids)
    monkeypatch.setattr(interpreter, "interpreter_entry", sabotage.one_slow_cta)
    assert torch.equal(in_interpreter(model("mini-gemma4-moe"), **options).logits(ids), expected)
