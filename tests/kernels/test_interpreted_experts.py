"""Mixtures of experts in Triton's interpreter."""

import pytest
import torch

from kogtune.engine.backends import interpreter
from kogtune.engine.loader import target
from kogtune.engine.loader.shapes import SHAPES
from kogtune.engine.model.families import read_spec
from kogtune.engine.reference.accuracy import Yardstick
from kogtune.engine.reference.routing import empty_choices
from tests.support import routers, sabotage
from tests.support.checkpoints import SPARSE, qwen3_moe, random_ids
from tests.support.experts import check_experts
from tests.support.markers import slow_case
from tests.support.quantized import FP8_128, FP8_ROWS, INT4_64, INT4_128, REORDERED

SMALL = {"programs": 2, "tile_rows": 32}


@pytest.mark.parametrize(
    ("name", "max_batch", "changes"),
    [
        ("mini-granitemoe", 1, {}),  # fewer teams than a token has experts
        ("mini-qwen3-moe", 8, {}),
        slow_case("mini-granitemoe", 8, {"programs": 7, "tile_rows": 16}),  # teams of two, and a CTA in none
        slow_case("mini-qwen3-moe", 1, {"programs": 5, "tile_rows": 4, "protocol": "counter"}),
        slow_case("mini-qwen3-moe", 8, {"programs": 8, "protocol": "counter"}),  # team members with no rows
        slow_case("mini-qwen3-moe", 1, {"ranks": 2}),
        slow_case("mini-granitemoe", 8, {"ranks": 4, "programs": 1}),  # two ranks for each KV head
    ],
)
def test_both_families_meet_the_accuracy_rule(model, in_interpreter, name, max_batch, changes):
    kernel = in_interpreter(model(name), max_batch=max_batch, **SMALL | changes)
    check_experts(kernel, model(name), random_ids(3 + max(max_batch, 2), 41), prefilled=3)


@pytest.mark.parametrize("max_batch", [slow_case(1), 8])
@pytest.mark.parametrize("rig", routers.RIGS)
def test_a_rigged_router(in_interpreter, tmp_path, rig, max_batch):
    folder = routers.rigged(tmp_path, rig)
    routers.RIGS[rig](in_interpreter(folder, max_batch=max_batch, **SMALL), folder)


@pytest.mark.slow
def test_a_reply_is_the_same_whichever_experts_the_other_rows_choose(model, in_interpreter):
    routers.check_invariance(in_interpreter(model("mini-granitemoe"), max_batch=8, **SMALL), count=3, steps=3)


@pytest.mark.slow
def test_a_slow_cta_changes_no_bit_where_dense_and_sparse_layers_alternate(in_interpreter, monkeypatch):
    """Every other layer has the same parity of tag, so a buffer that took the layer's tag would pass for new."""
    monkeypatch.setitem(SHAPES, "alternating", SPARSE["mini-qwen3-moe"] | {"num_hidden_layers": 4})
    ids = random_ids(10, 41)
    expected = in_interpreter("shape:alternating", max_batch=8, programs=3, tile_rows=16).logits(ids)
    monkeypatch.setattr(interpreter, "interpreter_entry", sabotage.one_slow_cta)
    assert torch.equal(in_interpreter("shape:alternating", max_batch=8, programs=3, tile_rows=16).logits(ids), expected)


@pytest.mark.parametrize(("max_batch", "ranks"), [(1, 1), slow_case(8, 1), slow_case(1, 2), slow_case(8, 2)])
def test_every_format_meets_the_accuracy_rule(in_interpreter, monkeypatch, max_batch, ranks):
    config = qwen3_moe(139, 16, 2, 2, 5, 2, 141, vocab=53, head_dim=16, num_hidden_layers=3)
    formats = {
        "router": [None, FP8_ROWS, None],
        "expert_gate_up": [REORDERED, FP8_128, INT4_64],
        "expert_down": [FP8_ROWS, INT4_128, REORDERED],
    }
    monkeypatch.setitem(SHAPES, "quantised", config)
    monkeypatch.setattr(target, "read_spec", lambda *stored: read_spec(*stored).with_formats(formats))
    kernel = in_interpreter("shape:quantised", ranks, max_batch=max_batch, programs=4 // ranks, tile_rows=128)
    spec, weights = kernel.placement.spec, [rank.weights for rank in kernel._model.ranks]
    ids = random_ids(3 + 2 * max_batch, spec.dims.vocab)
    logits = kernel.logits(ids, 3, choices=(choices := empty_choices(spec.dims, len(ids))))
    assert spec.dims.packed
    assert Yardstick.measure(spec, weights, ids, 3, choices).problem(logits) is None
