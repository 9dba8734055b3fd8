"""Both monokernels on every packed format, mixed between matrices and layers, against the torch reference."""

from dataclasses import replace

import pytest
import torch

from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.reference.accuracy import Yardstick
from kogtune.engine.sampling.sampler import Sampler
from kogtune.kernels.formats import WeightFormat
from tests.support import batches
from tests.support.checkpoints import random_ids
from tests.support.quantized import FP8_128, FP8_ROWS, INT4_64, INT4_128, INT4_ROWS, REORDERED

pytestmark = pytest.mark.gpu

SORTED = WeightFormat("int4", 128, "fp16", reordered=True)
LAYERS = 3

# A model, its ranks, its dtype, changes to the config, and the formats of qkv, out, gate_up, down and the head.
# A list gives a format for each layer.
CASES = {
    "ragged": ("ragged", 1, "bf16", {}, FP8_128, INT4_64, INT4_ROWS, REORDERED, INT4_128),
    "ragged-float16": ("ragged", 1, "fp16", {}, REORDERED, FP8_ROWS, INT4_128, FP8_128, SORTED),
    "wide": ("wide", 1, "bf16", {"programs": 41, "copies": 2}, INT4_128, FP8_ROWS, FP8_128, INT4_64, FP8_ROWS),
    "by-layer": (
        "qwen2",
        1,
        "bf16",
        {},
        [None, INT4_128, None],
        [SORTED, None, SORTED],
        FP8_ROWS,
        [INT4_128, INT4_128, None],
        None,
    ),
    "counter": ("mistral", 1, "bf16", {"protocol": "counter", "programs": 7}, SORTED, INT4_128, INT4_64, SORTED, None),
    "split-groups": ("split-llama", 2, "bf16", {}, INT4_128, SORTED, FP8_ROWS, FP8_128, None),
    "laneformer": ("lanes-eight", 1, "bf16", {}, FP8_ROWS, INT4_128, INT4_128, FP8_ROWS, None),
}


@pytest.mark.parametrize(
    ("backend", "max_batch"), [pytest.param("hopper", 8, marks=pytest.mark.hopper), ("portable", 1), ("portable", 8)]
)
@pytest.mark.parametrize("case", CASES)
def test_logits_meet_the_accuracy_rule_and_rows_are_independent(model, backend, max_batch, case):
    name, ranks, dtype, changes, *formats = CASES[case]
    options = Options(model(name), None, backend, dtype, 512, [0] * ranks, layers=LAYERS, max_batch=max_batch)
    target = resolve(options)
    *in_layers, head = formats
    matrices = zip(target.placement.spec.dims.layer.matrices, in_layers, strict=True)
    by_name = {matrix.name: it if isinstance(it, list) else [it] * LAYERS for matrix, it in matrices}
    spec = target.placement.spec.with_formats(by_name | {"head": [head]})
    kernel, weights = replace(target, placement=replace(target.placement, spec=spec)).load()
    kernel.configure(replace(kernel.default_config(kernel.placement), **changes))
    if kernel.config.copies != changes.get("copies", 1):
        pytest.skip("this card doesn't show two chiplets")

    ids = random_ids(300, 50)
    logits = kernel.logits(ids, prefilled=20)
    assert Yardstick.measure(spec, weights, ids, prefilled=20).problem(logits) is None
    assert torch.equal(kernel.logits(ids, prefilled=20), logits)

    requests = [(ids[: 1 + 20 * row], Sampler(300 - 35 * row, 1.0, seed=row)) for row in range(max_batch)]
    alone = [batches.run(kernel, [entry])[0] for entry in batches.prefilled(kernel, requests)]
    assert batches.run(kernel, batches.prefilled(kernel, requests, seed=1)) == alone


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_int4_keeps_its_accuracy_for_inputs_as_small_as_a_real_first_layers(model, backend, dtype):
    options = Options(model("llama3"), backend=backend, dtype=dtype, max_context=512, max_batch=8, quantize="int4")
    kernel, [weights] = (target := resolve(options)).load()
    weights.embedding.mul_(1e-3 / weights.embedding.float().std())
    kernel.configure(kernel.default_config(kernel.placement))
    ids = random_ids(300, 512)
    assert Yardstick.measure(target.placement.spec, [weights], ids, prefilled=0).problem(kernel.logits(ids)) is None


def test_a_quantised_prefill_gives_the_same_bits_every_time(model):
    """Its GEMM works around a race in Triton's pipelining."""
    kernel, _ = resolve(Options(model("wide"), max_context=512, quantize="int4")).load()
    ids, values, results = random_ids(500, 50), kernel._model.ranks[0].cache.values.zero_(), set()
    for _ in range(300):
        kernel.prefill(TokenRun(ids))
        results.add(int(values.view(torch.int16).sum()))
    assert len(results) == 1
