"""Qwen3.5's checkpoints: their layouts, formats and settings, against transformers."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from kogtune import KogtuneError
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.loader.memory import fit_context, needed_bytes
from kogtune.engine.loader.shapes import SHAPES
from kogtune.engine.loader.stand_in import can_stand_in
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.model.families import read_spec
from kogtune.kernels.common.build import unsupported
from tests.support.checkpoints import HYBRID, random_ids, relative_error, transformers_logits
from tests.support.mtp import oracle_logits
from tests.support.schemes import HYBRID_RECIPES

IDS = random_ids(150, 41)


def in_float32(folder, ranks=1, **options):
    return resolve(Options(folder, devices=["cpu"] * ranks, dtype="float32", max_context=200, **options)).load()[0]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", HYBRID)
def test_the_reference_and_its_mtp_head_match_their_oracles(model, warnings, name, ranks):
    backend = in_float32(model(name), ranks, speculate="mtp")
    assert relative_error(backend.logits(IDS, 145), transformers_logits(model(name), IDS, torch.float32)[145:]) < 1e-5
    reference = backend._model
    first, rest = TokenRun(IDS[:-1], next_token=IDS[-1]).split(70)
    reference.prefill(first)
    guesses = reference.logits(reference.guess(reference.forward(rest), rest), "mtp_head")
    assert relative_error(guesses, oracle_logits(model(name), IDS, torch.float32)[70:]) < 1e-5
    assert not warnings()


def test_experts_may_be_fused_as_qwen_publishes_them_in_16_bits(model, tmp_path):
    folder = shutil.copytree(model("qwen3.5-moe"), tmp_path / "fused")
    tensors = load_file(folder / "model.safetensors")
    for layer in range(3):
        stem = f"model.language_model.layers.{layer}.mlp.experts."
        gate, up, down = (
            torch.stack([tensors.pop(f"{stem}{index}.{part}_proj.weight") for index in range(21)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{stem}gate_up_proj": torch.cat((gate, up), 1), f"{stem}down_proj": down}
    save_file(tensors, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    fused, usual = (in_float32(it, speculate="mtp").logits(IDS, 148) for it in (folder, model("qwen3.5-moe")))
    assert torch.equal(fused, usual)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", HYBRID_RECIPES)
def test_a_quantised_checkpoint_computes_what_its_dequantised_copy_does(quantized, name, ranks):
    stored, dequantized = quantized(name).folder, quantized(name).dequantized
    backend, copy = (in_float32(it, ranks, speculate="mtp") for it in (stored, dequantized))
    formats, last = backend.placement.spec.formats, TokenRun(IDS[-1:], len(IDS), next_token=3)
    assert formats["delta_qkvz"][0] and formats["delta_out"][0] and not formats["delta_gates"][0]
    assert relative_error(backend.logits(IDS, 145), transformers_logits(dequantized, IDS, torch.float32)[145:]) < 1e-5
    guesses = []
    for each in (backend, copy):
        each.prefill(TokenRun(IDS, next_token=IDS[-1]))
        guesses.append(each._model.guess(each._model.forward(last), last)[0])
    assert relative_error(*guesses) < 1e-5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ({"layer_types": ["linear_attention"] * 2}, "no layer of type 'full_attention'"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "'sliding_attention'"),
        ({"linear_num_value_heads": 3}, "3 linear value heads over 2 key heads"),
        ({"partial_rotary_factor": 0.2}, "partial_rotary_factor 0.2"),
        ({"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim"),
        ({"text_config": "none"}, "text_config"),
        ({"model_type": "qwen3_5_moe_text", "mlp_only_layers": [0]}, "mlp_only_layers"),
    ],
)
def test_other_maths_is_refused_by_name(change, cause):
    with pytest.raises(KogtuneError, match=cause):
        read_spec(HYBRID["mini-qwen3.5"] | change)


def test_wide_deltanet_heads_and_uneven_ranks_are_refused(model):
    assert "DeltaNet" in unsupported(read_spec(HYBRID["mini-qwen3.5"] | {"linear_key_head_dim": 256}).dims)
    with pytest.raises(KogtuneError, match=r"2 DeltaNet key heads, don't divide among 4 devices; .* counts: 1, 2$"):
        resolve(Options(model("mini-qwen3.5"), devices=["cpu"] * 4))


def test_auto_takes_the_mtp_head_only_if_its_tensors_are_there(model, tmp_path):
    folder = shutil.copytree(model("mini-qwen3.5"), tmp_path / "tuned")
    has_head = [
        resolve(Options(folder, speculate=it)).placement.spec.dims.mtp for it in ("off", "ngram", "auto", "mtp")
    ]
    assert has_head == [False, False, True, True]
    tensors = load_file(model("mini-qwen3.5") / "model.safetensors")
    save_file({name: it for name, it in tensors.items() if "mtp" not in name}, folder / "model.safetensors")
    assert not resolve(Options(folder, speculate="auto")).placement.spec.dims.mtp
    with pytest.raises(KogtuneError, match=r"has no MTP head, as it has no mtp\.\* tensors"):
        resolve(Options(folder, speculate="mtp"))
    with pytest.raises(KogtuneError, match="DeltaNet state can't go back"):
        resolve(Options(folder, speculate=folder))


@pytest.mark.parametrize(("shape", "gigabytes"), [("0.8b", 1.50), ("27b", 51.25), ("35b-a3b", 5.89)])
def test_a_shape_reads_the_published_bytes_and_a_few_layers_stand_in_for_it(shape, gigabytes):
    spec = read_spec(SHAPES[f"qwen3.5-{shape}"])
    assert spec.dims.streamed_bytes(2) / 1e9 == pytest.approx(gigabytes, abs=0.01)
    assert [spec.with_layers(count).dims.attention_layers for count in (2, 4, 8)] == [(1,), (3,), (3, 7)]
    assert can_stand_in(spec.with_mtp(), 2)
    assert (spec.with_mtp().key, spec.with_mtp().without_mtp()) == (spec.key, spec)


@pytest.mark.parametrize(("spare_gb", "slots"), [(0, 11), (10, 17), (200, 36)])
def test_snapshots_share_the_pools_memory(spare_gb, slots):
    placement = resolve(Options("shape:qwen3.5-27b", "cpu", max_context=32768, max_batch=8), False).placement
    free = needed_bytes(placement, 0, 32768) + 2 * spare_gb * 10**9
    fitted = fit_context("it", replace(placement, free_bytes=free, max_pool_pages=None, max_state_slots=None), 0, False)
    assert fitted.state_slots == slots
    assert needed_bytes(fitted, 0, 32768) <= free
