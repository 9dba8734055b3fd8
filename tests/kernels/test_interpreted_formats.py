"""Quantised weights in Triton's interpreter, against the torch reference, which reads the same packed weights."""

import pytest

from kogtune.engine.loader import target
from kogtune.engine.loader.shapes import SHAPES
from kogtune.engine.model.families import read_spec
from kogtune.engine.reference.accuracy import Yardstick
from kogtune.kernels.formats import WeightFormat
from tests.support import laneformers
from tests.support.checkpoints import random_ids, sized
from tests.support.markers import slow_case
from tests.support.quantized import FP8_128, FP8_ROWS, INT4_64, INT4_128, INT4_ROWS, REORDERED

# No size is a multiple of a panel, and every row spans several groups and tiles.
RAGGED = sized("llama", 139, 269, 3, 1, vocab=53, head_dim=56, attention_bias=True, mlp_bias=True)
MIXED = {
    "qkv": [INT4_128, FP8_ROWS],
    "out": [FP8_128, None],
    "gate_up": [INT4_64, INT4_ROWS],
    "down": [REORDERED, WeightFormat("fp8", 32, "fp16")],
    "head": [INT4_128],
}


@pytest.fixture
def check(in_interpreter, monkeypatch):
    """`check(config, formats, ...)` runs a random model with those formats, and applies the accuracy rule."""

    def run(config, formats, max_batch=1, dtype="bfloat16", ranks=1, steps=1, **changes):
        config = config | {"num_hidden_layers": len(formats["down"]), "dtype": dtype}
        monkeypatch.setitem(SHAPES, "quantised", config)
        monkeypatch.setattr(target, "read_spec", lambda *stored: read_spec(*stored).with_formats(formats))
        changes = {"programs": 2, "tile_rows": 128, "tile_width": 256} | changes
        kernel = in_interpreter("shape:quantised", ranks, max_batch=max_batch, **changes)
        spec, weights = kernel.placement.spec, [rank.weights for rank in kernel._model.ranks]
        assert spec.dtype == dtype
        assert spec.dims.packed
        ids = random_ids(3 + steps * max_batch, spec.dims.vocab)
        assert Yardstick.measure(spec, weights, ids, 3).problem(kernel.logits(ids, 3)) is None

    return run


@pytest.mark.parametrize(
    ("max_batch", "dtype"), [(1, "bfloat16"), (8, "float16"), slow_case(1, "float16"), slow_case(8, "bfloat16")]
)
def test_every_format_meets_the_accuracy_rule_in_one_model(check, max_batch, dtype):
    check(RAGGED, MIXED, max_batch, dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("max_batch", "changes"),
    [
        (1, {"tile_rows": 4, "tile_width": 512, "programs": 1, "tiles_ahead": 2}),  # several tile groups
        (1, {"tile_rows": 8, "tile_width": 2048}),  # a thread has several pieces of a row
        (1, {"tile_rows": 8, "tile_width": 128, "tiles_ahead": 3, "double_buffer": True}),
        (1, {"tile_width": 128, "programs": 3}),  # CTAs with no rows
        (8, {"tile_rows": 16, "tile_width": 128, "programs": 1, "tiles_ahead": 3}),  # fewer panels than warps
        (8, {"tile_rows": 32, "tile_width": 1024}),  # a warp has several panels
    ],
)
def test_tiles_may_be_smaller_or_larger_than_a_panel(check, max_batch, changes):
    wide = RAGGED | {"intermediate_size": 1100} if changes.get("tile_width", 0) > 512 else RAGGED
    check(wide, MIXED, max_batch, **changes)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["tagged", "counter"])
@pytest.mark.parametrize("max_batch", [1, 8])
def test_inputs_are_reordered_afresh_in_every_step_and_layer_that_needs_it(check, max_batch, protocol):
    formats = {"qkv": [REORDERED] * 3, "gate_up": [REORDERED, None, REORDERED], "down": [None, REORDERED, None]}
    formats |= {"out": [REORDERED] * 3, "head": [REORDERED]}
    check(RAGGED, formats, max_batch, steps=3, protocol=protocol, tile_width=512)


@pytest.mark.slow
@pytest.mark.parametrize("max_batch", [1, 8])
def test_a_cut_between_lanes_may_split_a_group(check, max_batch):
    """`out` is cut at 96, which makes smaller groups. `down` is cut at 135, so its groups are padded."""
    config = RAGGED | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 48}
    formats = MIXED | {"out": [INT4_128, REORDERED], "down": [FP8_128, INT4_64]}
    check(config, formats, max_batch, ranks=2, steps=2, programs=1)


@pytest.mark.slow
@pytest.mark.parametrize("max_batch", [1, 8])
def test_lanes_of_one_launch_each_read_their_own_weights(check, max_batch):
    formats = {"qkv": [INT4_64] * 3, "out": [FP8_ROWS] * 3, "gate_up": [FP8_128] * 3, "down": [INT4_128] * 3}
    check(laneformers.CONFIGS["lanes-mini-early"], formats, max_batch, programs=1)
