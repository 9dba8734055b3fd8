"""Mixtures of experts on a GPU: the accuracy rule with forced routing, rigged routers, invariance and every format."""

from dataclasses import replace

import pytest

from kogtune.engine.loader.target import Options, resolve
from tests.support import routers
from tests.support.checkpoints import random_ids
from tests.support.experts import check_against_the_reference, check_experts
from tests.support.quantized import FP8_128, FP8_ROWS, INT4_64, INT4_128, REORDERED

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("max_batch", [1, 8])
@pytest.mark.parametrize(
    ("name", "ranks", "changes"),
    [
        pytest.param("qwen3-moe", 1, {}, id="qwen3"),
        pytest.param("granitemoe", 1, {"programs": 27, "protocol": "counter"}, id="granite"),
        pytest.param("granitemoe", 4, {}, id="four-ranks"),
    ],
)
def test_both_families_are_accurate_and_invariant(model, loaded, backend, max_batch, name, ranks, changes):
    kernel = loaded(model(name), backend, [0] * ranks, max_batch=max_batch, **changes)
    check_experts(kernel, model(name), random_ids(330, 515), prefilled=30, device="cuda")
    routers.check_invariance(kernel, count=max_batch, steps=300)


@pytest.mark.parametrize("max_batch", [1, 8])
def test_rigged_routers(loaded, backend, tmp_path, max_batch):
    for rig, check in routers.RIGS.items():
        folder = routers.rigged(tmp_path / rig.__name__, rig)
        check(loaded(folder, backend, max_batch=max_batch), folder)


@pytest.mark.parametrize(("quantize", "max_batch"), [(None, 1), (None, 8), ("fp8", 8)])
def test_two_layers_of_a_30b(backend, quantize, max_batch):
    options = Options("shape:qwen3-30b-a3b", None, backend, max_context=512, layers=2, max_batch=max_batch)
    routers.check_invariance(check_against_the_reference(resolve(replace(options, quantize=quantize))), max_batch, 40)


@pytest.mark.parametrize(
    ("backend", "max_batch"), [pytest.param("hopper", 8, marks=pytest.mark.hopper), ("portable", 1), ("portable", 8)]
)
def test_formats_that_differ_by_layer(model, backend, max_batch):
    target = resolve(Options(model("granitemoe"), None, backend, max_context=512, layers=2, max_batch=max_batch))
    formats = {"router": [None, FP8_ROWS], "expert_gate_up": [REORDERED, FP8_128], "expert_down": [INT4_64, INT4_128]}
    spec = target.placement.spec.with_formats(formats)
    kernel = check_against_the_reference(replace(target, placement=replace(target.placement, spec=spec)))
    routers.check_invariance(kernel, max_batch, 40)
