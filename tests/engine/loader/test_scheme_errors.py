"""Tests that unsupported schemes are refused by name, and that damaged quantised tensors are named."""

import json
import shutil
from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from kogtune import KogtuneError
from kogtune.engine.loader.schemes.registry import read_scheme
from kogtune.engine.loader.target import Options, resolve
from tests.engine.loader.test_checkpoints import JSON
from tests.support.schemes import rewrite

UP = "model.layers.0.mlp.up_proj"
GPTQ, AWQ, FP8 = ({"quant_method": method} for method in ("gptq", "awq", "fp8"))
W4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
W8 = {"num_bits": 8, "type": "float", "strategy": "channel"}


def ct(weights=W4, layout="pack-quantized", targets=("Linear",), **rest):
    groups = {"group_0": {"targets": list(targets), "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, **rest}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ({"load_in_4bit": True}, "quant_method 'bitsandbytes'"),
        ({"quant_method": "quark"}, "quant_method 'quark'"),
        ({"bits": 4, "group_size": 64}, "no quant_method"),
        (GPTQ | {"bits": 8}, "bits 8"),
        (GPTQ | {"group_size": 16}, "group_size 16"),
        (GPTQ | {"group_size": 0}, "group_size 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 3}}}, "bits 3"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "invalid pattern '('"),
        (AWQ | {"version": "gemv"}, "version 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"bits": 3}, "bits 3"),
        (AWQ | {"w_bit": 8}, "w_bit 8"),
        (AWQ | {"q_group_size": 16}, "q_group_size 16"),
        (FP8 | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (FP8 | {"weight_block_size": [128, 256]}, "weight_block_size 256"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size in config.json must be"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (ct(W4 | {"num_bits": 8}, "int-quantized"), "'int8' weights in the format 'int-quantized'"),
        (ct(W4 | {"type": "float"}, "nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        (ct(W4, "marlin-24"), "format 'marlin-24'"),
        (ct(W8, "dense"), "format 'dense'"),
        (ct(W8, "mxfp8-quantized"), "format 'mxfp8-quantized'"),
        (ct(W4 | {"strategy": "tensor_group"}), "strategy 'tensor_group'"),
        (ct({"num_bits": 4}), "strategy 'tensor'"),
        (ct(W8 | {"symmetric": False}, "float-quantized"), "asymmetric FP8"),
        (ct(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (ct(transform_config={"config_groups": {}}), "transform_config"),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name_from_the_config_alone(edited, refused, settings, cause):
    ((folder := edited("tiny", quantization_config=settings)) / "model.safetensors").unlink()
    assert cause in refused("bench", folder)


def test_a_quantised_laneformer_is_refused(edited, refused):
    assert "quantised Laneformer" in refused("bench", edited("lanes-sample", quantization_config=GPTQ))


def test_settings_in_a_file_of_their_own_are_asked_for_and_load_once_copied(quantized, tmp_path, refused):
    checkpoint = quantized("awq-g64")
    folder = shutil.copytree(checkpoint.folder, tmp_path / "early")
    shutil.copy(checkpoint.dequantized / "config.json", folder)
    assert "down_proj.qweight, but its config.json has no quantization_config" in refused("bench", folder)
    rewrite(folder, **AWQ, w_bit=4, q_group_size=64, zero_point=True, version="GEMM")
    assert resolve(Options(folder, "cpu")).placement.spec == resolve(Options(checkpoint.folder, "cpu")).placement.spec


def error_from(checkpoint, folder, change=None, **settings):
    """Return the error that loading a changed copy of a checkpoint raises."""
    rewrite(shutil.copytree(checkpoint.folder, folder, dirs_exist_ok=True), change, **settings)
    with pytest.raises(KogtuneError) as raised:
        resolve(Options(folder, "cpu", **checkpoint.options)).load()
    return str(raised.value)


DAMAGE = {
    "missing": lambda tensors, name: tensors.pop(name),
    "a row short": lambda tensors, name: tensors.update({name: tensors[name][:-1]}),
    "a column short": lambda tensors, name: tensors.update({name: tensors[name][..., :-1]}),
    "another dtype": lambda tensors, name: tensors.update({name: tensors[name].float().to(torch.float8_e5m2)}),
}


@pytest.mark.parametrize("name", ["qwen-fp8", "ct-fp8-channel", "ct-int4-row-zeros", "awq-g64", "gptq-desc-act"])
def test_any_missing_or_misshapen_tensor_of_a_module_is_named(quantized, tmp_path, name):
    checkpoint = quantized(name)
    tensors = [it for it in load_file(checkpoint.folder / "model.safetensors") if UP in it and "bias" not in it]
    assert len(tensors) >= 2
    for tensor in tensors:
        for kind, damage in DAMAGE.items():
            error = error_from(checkpoint, tmp_path, lambda it: damage(it, tensor))  # noqa: B023 (it is called at once)
            assert f"{tensor} " in error or f"{tensor};" in error, kind


@pytest.mark.parametrize(
    ("name", "suffix", "value", "fault"),
    [
        ("qwen-fp8", "weight_scale_inv", torch.inf, "has a scale that isn't finite"),
        ("qwen-fp8", "weight", torch.nan, "has a NaN"),
        ("ct-int4-row", "weight_scale", torch.nan, "has a scale that isn't finite"),
        ("ct-int4-row", "weight_shape", 139, "is [301, 139], but config.json implies [301, 140]"),
        ("ct-int4-actorder", "weight_g_idx", -1, "has indices that don't make groups of 64"),
        ("awq-g64", "scales", -torch.inf, "has a scale that isn't finite"),
        ("gptq-g128", "g_idx", 0, "has indices that don't make groups of 128"),
        ("gptq-g128", "g_idx", 2, "has indices that don't make groups of 128"),
        ("gptq-g128", "qzeros", 0x67777777, "has zero points, though config.json says that it is symmetric"),
        ("rounded-fp8", "weight", torch.inf, "has a weight that isn't finite"),
        ("rounded-int4", "weight", torch.nan, "has a weight that isn't finite"),
    ],
)
def test_one_bad_value_is_found_and_its_tensor_is_named(quantized, tmp_path, name, suffix, value, fault):
    error = error_from(quantized(name), tmp_path, lambda tensors: tensors[f"{UP}.{suffix}"].view(-1)[-1].fill_(value))
    assert error.startswith(f"{UP}.{suffix} {fault}")


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("awq-g64", {"group_size": 32}, "q_proj.scales has shape [3, 192], but config.json implies [6, 192]"),
        ("awq-g64", {"zero_point": False}, "q_proj.qzeros has zero points"),
        ("gptq-g128", {"checkpoint_format": "gptq_v2"}, "q_proj.qzeros has zero points"),
        ("ct-int4-g32-zeros", ct(W4 | {"group_size": 32}), "q_proj.weight_zero_point has zero points"),
        (
            "ct-int4-g128",
            ct(W4 | {"actorder": "group"}),
            "lacks the tensor model.layers.0.self_attn.q_proj.weight_g_idx",
        ),
        ("ct-int4-g128", ct(targets=["re:.*attn"]), "gate_proj is stored quantised, but no config group"),
        ("qwen-fp8", GPTQ, "q_proj.weight is stored as F8_E4M3"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors_is_refused(quantized, tmp_path, name, settings, cause):
    assert cause in error_from(quantized(name), tmp_path, **settings)


def test_a_quantised_embedding_is_refused(quantized, tmp_path):
    def quantize_embedding(tensors):
        tensors["model.embed_tokens.weight_packed"] = tensors.pop("model.embed_tokens.weight").int()

    assert "a quantised embedding" in error_from(quantized("ct-int4-row"), tmp_path, quantize_embedding)


VALID = [
    GPTQ | {"bits": 4, "group_size": 32, "sym": True, "meta": {"quantizer": []}, "dynamic": {"x": {"group_size": 64}}},
    AWQ | {"bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
    FP8 | {"weight_block_size": [128, 128]},
    ct(W4 | {"symmetric": True, "actorder": None}, sparsity_config={"format": "dense"}),
    ct(W8 | {"strategy": "block", "block_structure": [1, 32]}, "float-quantized"),
]


def places(value):
    """Yield the container and key of everything inside a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@given(st.sampled_from(VALID), st.data())
def test_any_settings_are_read_or_refused_in_one_line(settings, data):
    config = deepcopy({"quantization_config": settings})
    container, key = data.draw(st.sampled_from(list(places(config))))
    container[key] = data.draw(JSON)
    try:
        scheme = read_scheme(json.loads(json.dumps(config)))
    except KogtuneError as error:
        assert "\n" not in str(error)
    else:
        assert (scheme is None) == (not config["quantization_config"])
