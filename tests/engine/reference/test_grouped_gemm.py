"""Tests of the experts' products: one expert at a time in torch, and grouped in the kernels that a GPU uses."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kogtune.engine.model.weights import Projection
from kogtune.engine.reference import experts
from kogtune.engine.reference.accuracy import relative_error
from kogtune.kernels.dimensions import Experts
from kogtune.kernels.formats import ROUNDED_FORMATS
from kogtune.kernels.layer import Matrix
from tests.engine.reference.compiling import compiling_for
from tests.engine.reference.mixtures import check_mix, check_routing
from tests.support.builds import CARDS, instructions, scattered_reductions, spilled_bytes
from tests.support.quantized import FORMATS, FP8_128, INT4_128, REORDERED

EVERY_FORMAT = [None, *FORMATS, INT4_128.cut(900, 300)]


def name_of(held):
    return held.name if held else "16-bit"


def layer_of(held, count, hidden, ffn, device):
    """Return a layer's `expert_gate_up` and `expert_down`, full of zeros."""
    like, shapes = torch.empty(0, dtype=torch.bfloat16, device=device), ((ffn, hidden, 2), (hidden, ffn, 1))
    return [Projection.allocate(Matrix(*it, routed=True, experts=count, format=held), 1, like)[0] for it in shapes]


def compiled_for_a_30b(architecture, held, tokens, monkeypatch):
    compiled = compiling_for(architecture, monkeypatch)
    monkeypatch.setattr(experts, "runs_triton", lambda _: True)
    monkeypatch.setattr(experts, "architecture", lambda _: architecture)
    x = torch.zeros(tokens, 2048, dtype=torch.bfloat16)
    routes = experts.route(x, torch.zeros(tokens, 128), Experts(128, 8, 768, (0,)))
    experts.mix(x, routes, *layer_of(held, 128, 2048, 768, "meta"))
    assert not any(map(scattered_reductions, compiled))
    gate_up, down = (kernel for kernel in compiled if kernel.name == "_grouped_gemm")
    return gate_up, down


@pytest.mark.parametrize("held", EVERY_FORMAT, ids=name_of)
def test_torch_multiplies_by_one_expert_at_a_time(held):
    check_mix(held, torch.float32, [1, 9])


def test_the_kernels_match_in_the_interpreter():
    command = sys.executable, "-m", "tests.engine.reference.interpreted_experts"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert result.stdout == "checked\n", result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [64, 512, 1024])
@pytest.mark.parametrize("held", [None, FP8_128, *ROUNDED_FORMATS.values()], ids=name_of)
def test_on_hopper_every_load_of_the_loop_is_pipelined_and_nothing_spills(held, tokens, monkeypatch):
    for kernel in compiled_for_a_30b("sm_90", held, tokens, monkeypatch):
        ptx = instructions(kernel)
        loop = ptx[ptx.index("cp.async.wait_group") : ptx.rindex("cp.async.commit_group")]
        assert "wgmma.mma_async" in loop and not re.search(r"ld\.global|st\.shared|stmatrix", loop)
        assert held is None or set(re.findall(r"wgmma\.wait_group\.sync\.aligned (\d+)", ptx)) == {"0"}
        assert kernel.metadata.shared <= CARDS["sm_90"].unit.shared_bytes and not spilled_bytes(kernel)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_80", "sm_120", "gfx942"])
@pytest.mark.parametrize("held", [None, FP8_128, REORDERED], ids=name_of)
def test_the_kernels_fit_other_cards(architecture, held, monkeypatch):
    for kernel in compiled_for_a_30b(architecture, held, 512, monkeypatch):
        assert kernel.metadata.shared <= CARDS[architecture].unit.shared_bytes and not spilled_bytes(kernel)


@pytest.mark.gpu
def test_the_routing_matches_on_a_gpu():
    check_routing(5, 3, 9, "cuda")
    check_routing(128, 8, 1100, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("held", EVERY_FORMAT, ids=name_of)
def test_the_kernels_match_on_a_gpu(held):
    """The formats with tilings of their own meet every one of them."""
    token_counts = [1, 45, 300] if held in (None, FP8_128, INT4_128) else [45]
    dtype = torch.float16 if held and held.scale_dtype == "fp16" else torch.bfloat16
    check_mix(held, dtype, token_counts, hidden=651, ffn=300, device="cuda")


@pytest.mark.gpu
def test_an_expert_that_lies_past_2_to_the_31_elements_is_found():
    gate_up, down = layer_of(None, 130, 4096, 2048, "cuda")
    first, second = (it.weight[0, -1].normal_(0, 1 / 64).float() for it in (gate_up, down))
    x = torch.randn(3, 4096, dtype=torch.bfloat16, device="cuda")
    routes = experts.route(x, torch.arange(130.0, device="cuda").repeat(3, 1), Experts(130, 1, 2048, (0,)))
    gate, up = (x.float() @ first.T).chunk(2, 1)
    assert relative_error(experts.mix(x, routes, gate_up, down).float(), gate * gate.sigmoid() * up @ second.T) < 0.01
