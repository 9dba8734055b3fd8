"""The kernel builds that `make test` compiles in full, and a cheaper way to inspect any other build.

A full build takes 5 to 20 CPU seconds, so the list covers pairs of features and never their product. To cover a new
feature, add it to a build that is already here if the tests of that build allow it.
"""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import triton
from triton._C.libtriton import ir
from triton.compiler import make_backend

from kogtune.engine.backends.portable import PortableBackend
from kogtune.engine.loader.rounding import rounded_spec
from kogtune.engine.loader.shapes import SHAPES, Shape
from kogtune.engine.model.families import read_spec
from kogtune.engine.parallel.placement import Placement
from kogtune.kernels.dimensions import Delay
from kogtune.kernels.hopper.build import HopperBuild
from kogtune.kernels.hopper.config import default_config
from kogtune.kernels.sharding import ShardingPlan
from tests.support.builds import CARDS
from tests.support.checkpoints import MODELS
from tests.support.quantized import FP8_128, FP8_ROWS, INT4_64, INT4_128, INT4_ROWS, REORDERED, packed_in_turn

MAX_BUILDS = 25

LLAMA, QWEN3, LANEFORMER = (read_spec(SHAPES[name]) for name in ("llama-3.2-1b", "qwen3-8b", "laneformer-2b"))
SPARSE = read_spec(SHAPES["qwen3-30b-a3b"])
HYBRID = read_spec(SHAPES["qwen3.5-0.8b"])
RAGGED = replace(read_spec(MODELS["ragged"]), dtype="float16")
WIDEST_HEADS = read_spec(MODELS["one-kv-head"])
SMALL = replace(LLAMA, dims=replace(LLAMA.dims, hidden=256, ffn=512))
DELAYED = replace(SMALL, dims=replace(SMALL.dims, delay=Delay(4, 2, True, True, early=True, head="mean of norms")))


def shape_spec(name):
    """Return a shape's spec, with any formats that its checkpoint is published in."""
    return Shape.named(name).with_stored_formats(read_spec(SHAPES[name]))


def hopper(spec=LLAMA, ranks=1, dtype="bf16", traced=False, batched=False, **changes):
    """Return the Hopper build for an H100's default config, with `changes` to that config."""
    sharding, batched = ShardingPlan(spec.dims, ranks), batched or bool(spec.dims.packed)
    config = replace(default_config(sharding.lane, 132 // sharding.local_lanes, batched), **changes)
    assert (config.problem(132, batched) or config.format_problem(sharding.lane)) is None
    return HopperBuild(sharding, dtype, config, traced=traced, batch_rows=8 if batched else 1)


def on_card(architecture, spec=LLAMA, ranks=1, batched=False):
    devices = tuple(replace(CARDS[architecture], uuid=str(rank)) for rank in range(ranks))
    return Placement(spec, devices, 160, 0, max_batch=8 if batched else 1)


def portable(architecture, spec=LLAMA, ranks=1, batched=False, **changes):
    """Return the portable build for a card's default config, with `changes` to that config."""
    placement = on_card(architecture, spec, ranks, batched)
    config = replace(PortableBackend.default_config(placement), **changes)
    assert PortableBackend.problem(config, placement) is None
    return PortableBackend.build(config, placement)


BUILDS = {
    "hopper": hopper(),
    "hopper-quantized": hopper(packed_in_turn(LLAMA, FP8_ROWS, INT4_64, INT4_128, REORDERED)),
    "hopper-experts": hopper(rounded_spec(SPARSE, "fp8")),
    "hopper-hybrid": hopper(HYBRID),
    "hopper-traced": hopper(QWEN3, traced=True, evict_first=False),
    "hopper-ragged": hopper(RAGGED, dtype="fp16", ring_kib=208, preload=True),
    "hopper-widest": hopper(WIDEST_HEADS, warps=16, tile_width=512, ring_kib=208, keys_per_thread=4),
    "hopper-local-lanes": hopper(LANEFORMER, copies=2, grouped=True, fold=True, protocol="counter", backoff_ns=32),
    "hopper-batched": hopper(batched=True),
    "hopper-batched-two-shot": hopper(SMALL, ranks=2, batched=True, collective="two-shot"),
    "sm_80-delayed": portable("sm_80", DELAYED, ranks=2),
    "sm_89-batched-ragged": portable(
        "sm_89", packed_in_turn(RAGGED, INT4_64, REORDERED, None, FP8_128), batched=True, tiles_ahead=1
    ),
    "sm_90-copies": portable("sm_90", packed_in_turn(LLAMA, FP8_128, INT4_128, None, None), copies=2),
    "sm_120": portable("sm_120"),
    "gfx942-batched-counter": portable(
        "gfx942", packed_in_turn(LLAMA, FP8_ROWS, INT4_128, None, None), batched=True, protocol="counter"
    ),
    "gfx942-two-shot": portable(
        "gfx942", packed_in_turn(SMALL, INT4_ROWS, FP8_128, INT4_64, REORDERED), ranks=2, collective="two-shot"
    ),
    "gfx950": portable("gfx950"),
}


def cases(builds):
    """Return a pytest parameter for each named build. Those that aren't in BUILDS are marked slow."""
    return [
        pytest.param(build, id=name, marks=() if build in BUILDS.values() else pytest.mark.slow)
        for name, build in builds.items()
    ]


@cache
def inlined_ir(build):
    """Return the IR after Triton's first passes, which take a third of the time of a full build.

    They inline every function and drop dead code. Before them, function names spell out the whole config, so any
    two configs would differ.
    """

    def first_stage(source, target, options):
        backend, context, stages = make_backend(target), ir.context(), {}
        options = backend.parse_options(options)
        ir.load_dialects(context)
        backend.load_dialects(context)
        backend.add_stages(stages, options, source.language)
        codegen = backend.get_codegen_implementation(options)
        module = source.make_ir(target, options, codegen, backend.get_module_map(), context)
        for name, stage in stages.items():
            module = stage(module, {})
            if name in ("ttir", "ttgir"):
                return SimpleNamespace(src=source, ir=module.str_nodebug())

    with patch.object(triton, "compile", first_stage):
        return build.compile().ir
