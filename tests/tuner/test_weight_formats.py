"""Tests of the comparison of weight formats that `kogtune lookup` prints."""

from dataclasses import replace

import pytest

from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader import target
from kogtune.engine.loader.target import Options, resolve
from kogtune.kernels.formats import ROUNDED_FORMATS
from kogtune.tuner import weight_formats
from kogtune.tuner.weight_formats import compare_formats
from tests.benchmarks.replay import PROBES
from tests.support.builds import CARDS

MODEL, MEMORY = "shape:qwen3-32b", 40 << 30


@pytest.fixture(autouse=True)
def card(monkeypatch):
    monkeypatch.setattr(target, "find_device", lambda wanted: CARDS["sm_90"])
    monkeypatch.setattr(target, "free_bytes", lambda device: MEMORY)
    monkeypatch.setattr(weight_formats, "total_bytes", lambda device: MEMORY)


def test_smaller_formats_are_faster_and_fit_the_context_that_an_engine_would_get(db):
    plain, fp8, int4 = compare_formats(resolve(Options(MODEL), check_memory=False), Store(db), PROBES, 1024)
    assert [it.quantize for it in (plain, fp8, int4)] == [None, "fp8", "int4"]
    assert plain.memory_bytes > MEMORY > fp8.memory_bytes > int4.memory_bytes
    assert plain.tokens_per_s < fp8.tokens_per_s < int4.tokens_per_s
    assert 0 == plain.max_context < fp8.max_context < int4.max_context
    for estimate in (fp8, int4):
        assert resolve(Options(MODEL, quantize=estimate.quantize)).placement.max_context == estimate.max_context
    with pytest.raises(KogtuneError, match="needs"):
        resolve(Options(MODEL))


def test_a_checkpoints_own_format_is_listed_if_quantize_would_not_make_it(db):
    usual = resolve(Options(MODEL), check_memory=False)
    spec, held = usual.placement.spec, replace(ROUNDED_FORMATS["int4"], group=32)
    spec = spec.with_formats({matrix.name: [held] * spec.dims.layers for matrix in spec.dims.layer.matrices})
    listed = compare_formats(replace(usual, placement=replace(usual.placement, spec=spec)), Store(db), PROBES, 1)
    assert [it.quantization for it in listed[2:]] == ["int4-g32-bf16", "int4-g128-bf16"]
    assert [it.quantize for it in listed] == [None, "fp8", None, "int4"]


def test_lookup_lists_the_same_formats_whichever_it_is_asked_about(kogtune, kogtune_json):
    assert kogtune_json("lookup", MODEL)["formats"] == kogtune_json("lookup", MODEL, "--quantize", "int4")["formats"]
    rows = [line.split() for line in kogtune("lookup", MODEL).stdout.splitlines()]
    assert ["doesn't" in row for row in rows if "bfloat16" in row or "--quantize" in row] == [True, False, False]
