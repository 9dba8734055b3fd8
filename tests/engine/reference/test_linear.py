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
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.model.packed import PackedWeight
from kogtune.engine.reference import linear, packed_ops, packed_torch
from kogtune.engine.reference.tiling import choose_tiling
from kogtune.engine.reference.transformer import working_bytes
from kogtune.kernels.formats import ROUNDED_FORMATS
from tests.engine.reference.compiling import compiling_for
from tests.engine.reference.products import check_dequantize, check_linear, random_weight
from tests.support.builds import CARDS, cuobjdump, instructions, spilled_bytes
from tests.support.markers import slow_case
from tests.support.quantized import FORMATS

DTYPES = torch.bfloat16, torch.float16, torch.float32
each_format = pytest.mark.parametrize("held", FORMATS, ids=lambda held: held.name)


def placement_of(shape, quantize):
    return resolve(Options(f"shape:{shape}", "cpu", max_context=64, quantize=quantize), check_memory=False).placement


@each_format
def test_torch_dequantises_exactly_and_multiplies_slab_by_slab(held, monkeypatch):
    monkeypatch.setattr(linear, "_CPU_SLAB_BYTES", 1)
    for dtype in DTYPES:
        check_dequantize(packed_torch.dequantize, held, dtype, arranged=packed_torch.arranged)
        check_linear(held, dtype, [1, 5])
    check_linear(held.cut(900, 300), torch.float32, [5], lanes=3)


def test_the_kernels_match_in_the_interpreter():
    command = sys.executable, "-m", "tests.engine.reference.interpreted_linear"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert result.stdout == "checked\n", result.stderr


def compiled_gemm(architecture, held, tokens, monkeypatch):
    compiled, (weight, _) = compiling_for(architecture, monkeypatch), random_weight(held, 64, 512)
    tiling = choose_tiling(weight, tokens, architecture, CARDS[architecture].hardware.units)
    packed_ops.gemm(torch.zeros(1, tokens, 512, dtype=torch.bfloat16), weight, None, tiling)
    return next(kernel for kernel in compiled if kernel.name == "_gemm")


def spills_in_its_loop(kernel):
    """Some tilings keep the addresses of their results in local memory, which costs one store and one load."""
    if "cubin" not in kernel.asm:
        return spilled_bytes(kernel) > 0
    sass = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", cuobjdump(kernel, "-sass"))}
    jumps = [(int(to[1], 16), at) for at, text in sass.items() if (to := re.search(r"BRA.*0x(\w+)", text))]
    loops = "\n".join(text for at, text in sass.items() if any(start <= at <= end for start, end in jumps))
    assert "MMA" in loops
    return bool(re.search(r"\b(LDL|STL)", loops))


@pytest.mark.parametrize(
    ("held", "tokens"),
    [
        (ROUNDED_FORMATS["int4"], 512),
        slow_case(ROUNDED_FORMATS["int4"], 64),
        *(slow_case(held, 512) for held in (ROUNDED_FORMATS["fp8"], FORMATS[1], FORMATS[5])),
    ],
)
def test_on_hopper_the_gemm_unpacks_in_registers_and_two_ctas_share_an_sm(held, tokens, monkeypatch):
    kernel = compiled_gemm("sm_90", held, tokens, monkeypatch)
    ptx = instructions(kernel)
    loop = ptx[ptx.index("cp.async.wait_group") : ptx.rindex("cp.async.commit_group")]
    assert "wgmma.mma_async" in loop and not re.search(r"ld\.global|st\.shared|stmatrix", loop)
    assert set(re.findall(r"wgmma\.wait_group\.sync\.aligned (\d+)", ptx)) == {"0"}
    assert kernel.metadata.shared <= 113 << 10 and not spills_in_its_loop(kernel)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_120", "gfx942"])
@pytest.mark.parametrize("held", [FORMATS[1], FORMATS[4]], ids=lambda held: held.name)
def test_the_gemm_fits_other_cards_and_needs_no_fp8_hardware(architecture, held, monkeypatch):
    kernel = compiled_gemm(architecture, held, 64, monkeypatch)
    assert kernel.metadata.shared <= CARDS[architecture].unit.shared_bytes and not spills_in_its_loop(kernel)
    assert not re.search(r"e4m3|_fp8_|_f32_fp8", instructions(kernel))


@pytest.mark.parametrize(
    ("tokens", "splits"), [(1, [4, 4, 1, 4]), (64, [4, 4, 1, 4]), (128, [2, 4, 1, 4]), (512, [1, 2, 1, 2])]
)
def test_an_8b_gets_the_splits_that_were_fastest_and_long_chunks_are_dequantised(tokens, splits, monkeypatch):
    monkeypatch.setattr("kogtune.engine.reference.tiling.TALL_INT4_GEMM_SPILLS", False)  # as where they were timed
    *matrices, _ = placement_of("qwen3-8b", "int4").spec.dims.matrices
    weights = [PackedWeight.allocate(it, it.format, 1, torch.device("meta"))[0] for it in matrices]
    assert [choose_tiling(weight, tokens, "sm_90", 132).splits for weight in weights] == splits
    assert not any(choose_tiling(weight, 512 + tokens, "sm_90", 132) for weight in weights)


@pytest.mark.parametrize("quantize", ROUNDED_FORMATS)
def test_the_working_space_counts_a_bounded_slab_for_the_graphs_and_another_outside_them(quantize):
    plain, packed = (working_bytes(placement_of("qwen3-32b", it).sharding, 64) for it in (None, quantize))
    assert 2 * (150 << 20) < packed - plain < 2 * (200 << 20)


def test_the_scratch_space_counts_one_expert_in_float32():
    assert linear.scratch_bytes(placement_of("qwen3-30b-a3b", None).spec.dims, 1) == 4 * 2 * 768 * 2048


def test_computing_in_float32_needs_no_memory_for_a_copy_of_packed_weights():
    placement = placement_of("llama-3.2-1b", "int4")
    config, dims = replace(TorchBackend.default_config(placement), compute_dtype="float32"), placement.spec.dims
    needed = placement.spec.weight_bytes + placement.cache_bytes("float32") + 4 * dims.vocab * dims.hidden
    assert TorchBackend.problem(config, replace(placement, free_bytes=needed + (1 << 20))) is None
    assert "no memory" in TorchBackend.problem(config, replace(placement, free_bytes=needed))


@pytest.mark.gpu
@each_format
def test_the_kernels_match_on_a_gpu(held, monkeypatch):
    monkeypatch.setattr(linear, "_SLAB_BYTES", 1)
    for dtype in (DTYPES[FORMATS.index(held) % 2], torch.float32):
        check_dequantize(packed_ops.dequantize, held, dtype, "cuda")
        check_linear(held, dtype, [1, 300, 1024], width=1100, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("held", [*ROUNDED_FORMATS.values(), FORMATS[3].cut(9000, 3000)], ids=lambda held: held.name)
def test_every_size_of_chunk_matches_on_a_gpu_for_several_lanes(held):
    check_linear(held, torch.bfloat16, [32, 64, 128, 256, 512, 768], 1024, 3000, lanes=2, device="cuda")
