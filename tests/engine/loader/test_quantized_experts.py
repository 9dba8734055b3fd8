"""Tests of experts in every weight format, against the oracles of tests/support/schemes.py."""

import shutil
from dataclasses import replace

import pytest
import torch

from kogtune import KogtuneError
from kogtune.engine.loader import views
from kogtune.engine.loader.rounding import round_to_nearest
from kogtune.engine.loader.shapes import Shape
from kogtune.engine.model.families import read_spec
from kogtune.kernels.formats import ROUNDED_FORMATS
from tests.engine.loader.test_schemes import assert_exact, format_names, matrices_of, target_of
from tests.support.checkpoints import SPARSE, random_ids, relative_error, transformers_logits
from tests.support.loaded import loaded_matrices
from tests.support.markers import slow_case
from tests.support.quantized import FORMATS, packed_as
from tests.support.schemes import SPARSE_RECIPES, rewrite

QUICK = ("moe-qwen-fp8", 2), ("moe-ct-mixed", 1), ("moe-awq-g64", 4), ("moe-gptq-desc-act", 2)
EVERY = [(name, ranks) for name in SPARSE_RECIPES for ranks in (1, 2, 4)]
UP = "model.layers.1.mlp.experts.6.up_proj"


@pytest.mark.parametrize(("name", "ranks"), [case if case in QUICK else slow_case(*case) for case in EVERY])
def test_every_weight_is_exactly_the_oracles(quantized, monkeypatch, warnings, name, ranks):
    monkeypatch.setattr(views, "EXPERT_SLAB_VALUES", 60_000)
    matrices = matrices_of(quantized(name).folder, ranks)
    assert {f"{UP}.weight", "model.layers.2.mlp.gate.weight"} <= matrices.keys()
    assert_exact(matrices, quantized(name))
    assert len(warnings()) == (name == "moe-ct-mixed")


@pytest.mark.parametrize("name", [it if it == "moe-gptq-desc-act" else slow_case(it) for it in SPARSE_RECIPES])
def test_two_ranks_match_transformers_in_float32(quantized, name):
    checkpoint, ids = quantized(name), random_ids(24, 32)
    exact = transformers_logits(checkpoint.dequantized, ids, torch.float32)
    assert relative_error(checkpoint.engine(devices=["cpu"] * 2, dtype="float32").logits(ids), exact) < 2e-5


def test_a_layers_experts_share_the_finest_format_or_are_held_in_16_bits(quantized):
    formats = format_names(quantized("moe-ct-mixed").folder)
    assert formats["expert_gate_up"] == formats["expert_down"] == [None, "int4-g32-zp-reordered-fp32", None]
    assert formats["router"] == [None, "int4-g64-fp16", "int4-g64-fp16"]
    assert formats["gate_up"] == ["int4-g64-fp16", None, None]
    assert format_names(quantized("moe-qwen-fp8").folder)["router"] == [None] * 3


@pytest.mark.parametrize(("name", "ranks", "kind"), [("mini-qwen3-moe", 2, "int4"), ("mini-granitemoe", 4, "fp8")])
def test_quantize_rounds_each_expert_and_leaves_the_router(model, monkeypatch, name, ranks, kind):
    before = matrices_of(model(name))
    monkeypatch.setattr(views, "EXPERT_SLAB_VALUES", 2500)
    for tensor, after in matrices_of(model(name), ranks, quantize=kind).items():
        rounded = round_to_nearest(before[tensor], ROUNDED_FORMATS[kind]).dequantize()
        assert torch.equal(after, rounded if "proj" in tensor else before[tensor]), tensor


@pytest.mark.parametrize("held", FORMATS, ids=lambda held: held.name)
def test_a_shape_in_any_format_is_its_16_bit_self_rounded_on_any_number_of_ranks(monkeypatch, held):
    monkeypatch.setattr(views, "EXPERT_SLAB_VALUES", 12_000)
    config = SPARSE["mini-qwen3-moe"] | {"moe_intermediate_size": 139}
    plain, shape = replace(read_spec(config).with_layers(1), dtype="float32"), Shape("shape", config)
    before = loaded_matrices(shape, plain)
    for tensor, after in loaded_matrices(shape, packed_as(plain, held), 2).items():
        if tensor != "lm_head.weight":
            rounded = round_to_nearest(before[tensor], held).dequantize()
            assert torch.equal(after.sort().values, rounded.sort().values)
            assert torch.equal(after, rounded) != held.reordered


def test_a_missing_or_damaged_expert_is_named(quantized, tmp_path):
    folder = shutil.copytree(quantized("moe-awq-g64").folder, tmp_path / "changed")
    with pytest.raises(KogtuneError, match=f"{UP}.scales has a scale that isn't finite"):
        matrices_of(rewrite(folder, lambda tensors: tensors[f"{UP}.scales"].fill_(torch.inf)))
    with pytest.raises(KogtuneError, match=f"lacks the tensor {UP}.qzeros"):
        target_of(rewrite(folder, lambda tensors: tensors.pop(f"{UP}.qzeros")))


def test_fused_experts_must_be_in_16_bits_in_a_quantised_checkpoint(model, edited):
    name, folder = "model.layers.1.block_sparse_moe.input_linear.weight", edited("mini-granitemoe")
    plain = matrices_of(model("mini-granitemoe"))
    assert all(torch.equal(it, plain[key]) for key, it in matrices_of(rewrite(folder, quant_method="fp8")).items())
    rewrite(folder, lambda tensors: tensors.update({name: tensors[name].to(torch.float8_e4m3fn)}))
    with pytest.raises(KogtuneError, match=rf"fused experts \({name}\) isn't supported"):
        target_of(folder)
