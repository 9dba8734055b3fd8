"""Tests of quantised checkpoints against outside oracles. See tests/support/schemes.py."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from kogtune import KogtuneError
from kogtune.engine.loader import views
from kogtune.engine.loader.files import ModelFiles
from kogtune.engine.loader.schemes.base import Module
from kogtune.engine.loader.schemes.registry import read_scheme
from kogtune.engine.loader.shapes import Shape
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.loader.tensors import Shards
from tests.support.checkpoints import random_ids, relative_error
from tests.support.loaded import loaded_matrices
from tests.support.markers import slow_case
from tests.support.schemes import NAMES, RECORDED, rewrite

IDS = random_ids(24, 32)
UP = "model.layers.0.mlp.up_proj"
QUICK = "qwen-fp8", "ct-mixed", "awq-g64", "gptqmodel-v1-desc-act", "rounded-int4"


def target_of(folder, **options):
    return resolve(Options(folder, "cpu", **options))


def format_names(folder):
    formats = target_of(folder).placement.spec.formats
    return {matrix: [held and held.name for held in layers] for matrix, layers in formats.items()}


def matrices_of(folder, ranks=1, **options):
    target = target_of(folder, dtype="float32", **options)
    target.source.check(target.placement.spec)
    return loaded_matrices(target.source, target.placement.spec, ranks)


def assert_exact(matrices, checkpoint):
    oracle = checkpoint.weights
    assert [name for name, weight in matrices.items() if not torch.equal(weight, oracle[name])] == []


@pytest.fixture
def changed(quantized, tmp_path):
    """`changed(name, change_tensors, key=value)` returns a changed copy of a checkpoint's folder."""
    return lambda name, *change, **settings: rewrite(
        shutil.copytree(quantized(name).folder, tmp_path / "changed"), *change, **settings
    )


@pytest.mark.parametrize("name", NAMES)
def test_every_weight_is_exactly_the_oracles(quantized, name, warnings):
    checkpoint = quantized(name)
    assert_exact(matrices_of(checkpoint.folder, **checkpoint.options), checkpoint)
    assert len(warnings()) == (name == "ct-unfusable")


@pytest.mark.parametrize("name", [it if it in QUICK else slow_case(it) for it in NAMES if it not in RECORDED])
def test_two_ranks_read_the_same_weights_in_slabs_that_split_words_and_blocks(quantized, monkeypatch, name):
    monkeypatch.setattr(views, "SLAB_VALUES", 7000)
    checkpoint = quantized(name)
    assert_exact(matrices_of(checkpoint.folder, 2, **checkpoint.options), checkpoint)


@settings(max_examples=40)
@given(
    st.sampled_from(["qwen-fp8", "ct-int4-g32-zeros", "awq-g64", "gptq-desc-act"]),
    st.integers(0, 140),
    st.integers(1, 20),
)
def test_any_rows_can_be_read_alone(quantized, name, start, count):
    checkpoint, rows = quantized(name), slice(start, start + count)
    files, weight = ModelFiles(str(checkpoint.folder)), checkpoint.weights[f"{UP}.weight"]
    with Shards(files).open() as tensors:
        stored = read_scheme(files.read_json("config.json")).open(Module(tensors, UP, *weight.shape))
        assert torch.equal(stored.read(rows, torch.device("cpu")).dequantize(), weight[rows])


@pytest.mark.parametrize("name", [name if name in QUICK else slow_case(name) for name in NAMES])
def test_the_torch_backend_meets_the_accuracy_rule(quantized, device, name):
    checkpoint = quantized(name)
    rule, devices = checkpoint.rule(IDS), [device] * (1 if name in RECORDED else 2)
    rule.check_logits(checkpoint.engine(device=device, backend="torch").logits(IDS))
    assert relative_error(checkpoint.engine(devices=devices, dtype="float32").logits(IDS), rule.exact) < 2e-5


def test_gptqmodels_zero_points_of_0_borrow_from_the_next_nibble(quantized, changed):
    """Read as other tools' are, they give other weights. So the recorded checkpoint does cover that case."""
    name = "gptqmodel-v1-desc-act"
    assert not torch.equal(
        matrices_of(changed(name, meta=None))[f"{UP}.weight"], quantized(name).weights[f"{UP}.weight"]
    )


def test_block_fp8_is_read_as_transformers_reads_it(quantized):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    folder = quantized("qwen-fp8-whole-blocks").folder
    stored, ours = load_file(folder / "model.safetensors"), matrices_of(folder)
    for name in ours.keys() - {"lm_head.weight"}:
        theirs = Fp8Dequantize(None).convert({"weight": stored[name], "weight_scale_inv": stored[f"{name}_scale_inv"]})
        assert torch.equal(ours[name], theirs["weight"])


@pytest.mark.parametrize(
    ("name", "held"),
    [
        ("qwen-fp8", "fp8-g128-bf16"),
        ("ct-fp8-tensor", "fp8-row-fp32"),
        ("ct-int4-row", "int4-row-fp16"),
        ("ct-int4-row-zeros", "int4-g128-zp-fp16"),
        ("ct-int4-actorder", "int4-g64-reordered-bf16"),
        ("awq-g64", "int4-g64-zp-fp16"),
        ("gptq-g128", "int4-g128-fp16"),
        ("gptq-desc-act", "int4-g64-zp-reordered-fp16"),
    ],
)
def test_each_scheme_is_held_in_its_smallest_format(quantized, name, held):
    layers = {matrix: [held] * 2 for matrix in ("qkv", "out", "gate_up", "down")}
    assert format_names(quantized(name).folder) == layers | {"head": [None]}


def test_fused_parts_share_the_finer_format_and_a_stand_in_keeps_the_mix(quantized):
    folder = quantized("ct-mixed").folder
    assert format_names(folder) == {
        "qkv": ["int4-g32-zp-fp32", "int4-g64-bf16", "int4-g64-bf16"],
        "out": ["int4-g64-bf16"] * 3,
        "gate_up": ["fp8-row-bf16", "fp8-g128-bf16", "fp8-row-bf16"],
        "down": [None, "fp8-g128-bf16", "fp8-row-bf16"],
        "head": ["int4-g64-fp16"],
    }
    stand_in = target_of(folder, layers=3)
    assert isinstance(stand_in.source, Shape)
    assert stand_in.placement.spec == target_of(folder).placement.spec


def test_parts_that_cant_share_a_format_are_held_in_16_bits_with_one_warning(quantized, warnings):
    folder = quantized("ct-unfusable").folder
    formats = format_names(folder)
    assert (formats["qkv"], formats["gate_up"]) == ([None, None], [None, "int4-g32-fp16"])
    matrices_of(folder)
    [warning] = warnings()
    assert "7 of the quantised tensors, such as model.layers.0.self_attn.q_proj.weight, are held in 16 bits" in warning


def test_a_16_bit_shape_rounded_has_the_key_of_the_usual_checkpoint(quantized):
    checkpoint = quantized("ct-int4-g128")
    assert target_of(checkpoint.dequantized, quantize="int4").key(1).model == target_of(checkpoint.folder).key(1).model


def test_quantize_accepts_only_the_kind_that_a_checkpoint_has(quantized, changed):
    folder = quantized("awq-g64").folder
    assert target_of(folder, quantize="int4").placement.spec == target_of(folder).placement.spec
    with pytest.raises(KogtuneError, match="already quantised to fp8 and int4"):
        target_of(quantized("ct-mixed").folder, quantize="int4")

    def keep_one_part(tensors):
        others = {name: it for name, it in quantized("awq-g64").weights.items() if not name.startswith(UP)}
        kept = {name: it for name, it in tensors.items() if name.startswith(UP)}
        tensors.clear()
        tensors.update(kept | others)

    with pytest.raises(KogtuneError, match="already quantised in part"):
        matrices_of(changed("awq-g64", keep_one_part), quantize="fp8")


def test_a_quantised_head_unties_the_model_and_auto_takes_the_embeddings_dtype(quantized, changed):
    path = changed("gptq-v2-g32") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": True, "dtype": "auto"}))
    assert target_of(path.parent).placement.spec == target_of(quantized("gptq-v2-g32").folder).placement.spec


def test_activation_scales_are_ignored_and_an_unexpected_bias_is_reported(quantized, changed, warnings):
    def add(tensors):
        tensors[f"{UP}.input_scale"] = tensors["model.layers.0.self_attn.k_scale"] = torch.ones(1)
        tensors[f"{UP}.weight_zero_point"] = torch.zeros(640, 3, dtype=torch.int8)

    folder = changed("ct-int4-g128", add, kv_cache_scheme={"num_bits": 8, "type": "float"})
    assert_exact(matrices_of(folder), quantized("ct-int4-g128"))
    assert warnings() == []
    matrices_of(rewrite(folder, lambda tensors: tensors.update({f"{UP}.bias": torch.ones(640)})))
    assert f"such as {UP}.bias" in warnings()[0]


def test_fp8_with_no_block_size_has_a_scale_for_each_tensor(quantized, changed):
    def as_scalars(tensors):
        tensors.update({name: it.squeeze() for name, it in tensors.items() if name.endswith("weight_scale")})

    assert_exact(matrices_of(changed("ct-fp8-tensor", as_scalars, quant_method="fp8")), quantized("ct-fp8-tensor"))


def test_resolving_a_16_bit_checkpoint_opens_no_weights(edited):
    ((folder := edited("tiny")) / "model.safetensors").unlink()
    assert target_of(folder, quantize="fp8").placement.spec.dims.packed
