"""Tests of `--quantize`, and of shapes in any format."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kogtune import KogtuneError
from kogtune.engine.loader import views
from kogtune.engine.loader.rounding import round_to_nearest, rounded_spec
from kogtune.engine.loader.shapes import Shape
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.model.families import read_spec
from kogtune.kernels.formats import MXFP4, ROUNDED_FORMATS
from tests.support import laneformers
from tests.support.checkpoints import sized
from tests.support.loaded import loaded_matrices
from tests.support.markers import slow_case
from tests.support.quantized import FORMATS, REORDERED, packed_as

FINELY_SCALED = [held for held in FORMATS if held != MXFP4]  # only a shape's random weights are rounded to MXFP4
SPLIT = sized("llama", 136, 301, 4, 4, vocab=41, head_dim=24, attention_bias=True, num_hidden_layers=1)


@settings(max_examples=40)
@given(st.sampled_from(FINELY_SCALED), st.integers(1, 300), st.sampled_from([1e-3, 1.0, 1e3]), st.integers(0, 9))
def test_each_weight_is_rounded_to_the_nearest_code_and_zeros_stay_zeros(held, width, size, seed):
    weights = (torch.randn(4, width, generator=torch.Generator().manual_seed(seed)) * size).bfloat16()
    weights[0], weights[1, ::2] = 0, 0
    rounded = round_to_nearest(weights, held)
    error = (rounded.dequantize() - weights).abs()
    others = (replace(rounded, codes=torch.full_like(rounded.codes, code)) for code in range(1 << held.bits))
    best = torch.stack([(it.dequantize() - weights).abs().nan_to_num(torch.inf) for it in others]).amin(0)
    assert (error <= best + 1e-6 * size).all()
    assert (error <= weights.abs().amax(1, keepdim=True) / (15 if held.kind == "fp8" else 7.5)).all()
    assert not error[weights == 0].any()


@pytest.mark.parametrize(
    ("name", "ranks", "kind"), [("mini-ragged", 1, "fp8"), ("mini-split", 4, "int4"), ("lanes-sample", 2, "int4")]
)
def test_a_checkpoints_whole_rows_are_rounded_before_they_are_cut(model, monkeypatch, kind, name, ranks):
    target = resolve(Options(model(name), "cpu", quantize=kind))
    spec, plain = target.placement.spec, target.placement.spec.with_formats({})
    before = loaded_matrices(target.source, plain, 1)
    monkeypatch.setattr(views, "SLAB_VALUES", 2000)
    for tensor, after in loaded_matrices(target.source, spec, ranks).items():
        rounded = round_to_nearest(before[tensor], ROUNDED_FORMATS[kind]).dequantize().view_as(after)
        assert torch.equal(after, before[tensor] if tensor == "lm_head.weight" else rounded), tensor


@pytest.mark.parametrize("held", FORMATS, ids=lambda held: held.name)
@pytest.mark.parametrize("config", [SPLIT, slow_case(laneformers.CONFIGS["lanes-sample"])], ids=["llama", "laneformer"])
def test_a_shape_in_any_format_is_its_16_bit_self_rounded_on_any_number_of_ranks(monkeypatch, held, config):
    monkeypatch.setattr(views, "SLAB_VALUES", 9000)
    plain, shape = read_spec(config).with_layers(1), Shape("shape", config)
    spec = plain.with_formats(packed_as(plain, held).formats | {"head": [held]})
    before, one, two = (loaded_matrices(shape, it, ranks) for it, ranks in [(plain, 1), (spec, 1), (spec, 2)])
    for tensor, after in one.items():
        rounded = round_to_nearest(before[tensor], held).dequantize().view_as(after)
        assert torch.equal(after, two[tensor])
        assert torch.equal(after.sort().values, rounded.sort().values)
        assert torch.equal(after, rounded) != held.reordered


@pytest.mark.parametrize("kind", ["int8", "", "FP8", True, ["fp8"]])
def test_an_unknown_kind_is_refused(kind):
    with pytest.raises(KogtuneError, match="quantize must be 'fp8' or 'int4', not "):
        resolve(Options("shape:smollm2-135m", "cpu", quantize=kind))


def test_a_quantised_model_is_never_rounded_again():
    spec = packed_as(read_spec(SPLIT), REORDERED)
    assert rounded_spec(spec, "int4") == spec
    with pytest.raises(KogtuneError, match="already quantised to int4"):
        rounded_spec(spec, "fp8")
