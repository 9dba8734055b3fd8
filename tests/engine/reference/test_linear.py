"""Tests of products with packed weights: in torch, and in the kernels that prefill uses on a GPU."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kogtune.engine.backends.torch_backend import TorchBackend
from kogtune.engine.loader.rounding import ROUNDED_FORMATS
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.reference import linear, packed_ops
from kogtune.engine.reference.transformer import working_bytes
from tests.engine.reference.compiling import compiling_for
from tests.engine.reference.products import check_dequantize, check_linear, random_weight
from tests.support.builds import CARDS, instructions, spilled_bytes
from tests.support.markers import slow_case
from tests.support.quantized import FORMATS

DTYPES = torch.bfloat16, torch.float16, torch.float32
each_format = pytest.mark.parametrize("held", FORMATS, ids=lambda held: held.name)


def placement_of(shape, quantize):
    return resolve(Options(f"shape:{shape}", "cpu", max_context=64, quantize=quantize), check_memory=False).placement


@each_format
def test_torch_dequantises_exactly_and_multiplies_slab_by_slab(held, monkeypatch):
    monkeypatch.setattr(linear, "_TWIN_SLAB_BYTES", 1)
    for dtype in DTYPES:
        check_dequantize(linear.dequantize, held, dtype)
        check_linear(held, dtype, [1, 5])
    check_linear(held.cut(900, 300), torch.float32, [5], lanes=3)


def test_the_kernels_match_in_the_interpreter():
    command = sys.executable, "-m", "tests.engine.reference.interpreted_linear"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert result.stdout == "checked\n", result.stderr


@pytest.mark.parametrize("quantize", ROUNDED_FORMATS)
def test_the_working_space_counts_a_bounded_slab_for_the_graphs_and_another_outside_them(quantize):
    plain, packed = (working_bytes(placement_of("qwen3-32b", it).sharding, 64) for it in (None, quantize))
    assert 2 * (150 << 20) < packed - plain < 2 * (200 << 20)


def test_computing_in_float32_needs_no_memory_for_a_copy_of_packed_weights():
    placement = placement_of("llama-3.2-1b", "int4")
    config, dims = replace(TorchBackend.default_config(placement), compute_dtype="float32"), placement.spec.dims
    needed = placement.spec.weight_bytes + placement.cache_bytes("float32") + 4 * dims.vocab * dims.hidden
    assert TorchBackend.problem(config, replace(placement, free_bytes=needed + (1 << 20))) is None
    assert "no memory" in TorchBackend.problem(config, replace(placement, free_bytes=needed))


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernels_match_on_a_gpu(held, dtype, monkeypatch):
    monkeypatch.setattr(linear, "_SLAB_BYTES", 1)
    check_dequantize(packed_ops.dequantize, held, dtype, "cuda")
    check_linear(held, dtype, [1, 70, 1024], width=1100, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("held", [*ROUNDED_FORMATS.values(), FORMATS[3].cut(9000, 3000)], ids=lambda held: held.name)
def test_every_size_of_chunk_matches_on_a_gpu_for_several_lanes(held):
    check_linear(held, torch.bfloat16, [32, 64, 128, 256, 512, 768], 1024, 3000, lanes=2, device="cuda")
