"""Tests of fitting the context and the KV pool to the free memory."""

import re
from dataclasses import is_dataclass, replace
from itertools import chain
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kogtune.engine.backends.base import Backend
from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.memory import fit_context, needed_bytes, rank_weight_bytes
from kogtune.engine.loader.rounding import rounded_spec
from kogtune.engine.loader.shapes import SHAPES
from kogtune.engine.model.families import read_spec
from kogtune.engine.model.weights import Weights
from kogtune.engine.parallel.devices import find_device
from kogtune.engine.parallel.placement import Placement
from kogtune.kernels.paging import pages_for
from tests.engine.reference.pools import load
from tests.kernels.builds import CARDS
from tests.support.quantized import FORMATS, packed_as

GIB = 1 << 30
H100 = CARDS["sm_90"]


def fitted(shape, free_bytes, max_batch, device=H100):
    spec = read_spec(SHAPES[shape])
    return fit_context(shape, Placement(spec, (device,), spec.context, free_bytes, max_batch=max_batch), 0, True)


def taken_bytes(placement):
    return needed_bytes(placement, 0, placement.max_context)


@given(
    st.sampled_from(["llama-3.2-1b", "laneformer-2b", "qwen3-0.6b"]), st.integers(6 * GIB, 80 * GIB), st.integers(2, 8)
)
def test_a_batch_keeps_the_context_and_leaves_half_of_the_remaining_memory(shape, free, max_batch):
    alone, batched = fitted(shape, free, 1), fitted(shape, free, max_batch)
    assert batched.max_context == alone.max_context
    assert alone.pool_pages == 1 + alone.cache_layout.tables * (pages_for(alone.max_context) + 1)
    assert alone.pool_pages <= batched.pool_pages <= 1 + max_batch * (alone.pool_pages - 1)
    assert 0 <= taken_bytes(batched) - taken_bytes(alone) <= (free - taken_bytes(alone)) / 2


def test_sliding_layers_need_no_room_for_the_whole_context():
    gemma = fitted("gemma-4-31b", 78 * GIB, 8)
    assert gemma.max_context > 65536
    assert gemma.pool_pages < 1.2 * pages_for(gemma.max_context)  # one of its six tables has no window
    batch = replace(gemma, max_context=4000).with_room_for_a_batch  # one whole context would fit, but not all eight
    each = (Backend.own_pages(SimpleNamespace(placement=batch), 4000, sequence) for sequence in range(8))
    taken = [page for tables in each for page in set(chain(*tables))]
    assert len(set(taken)) == len(taken) == max(taken) < batch.pool_pages < 8 * 6 * pages_for(4000)


def test_an_8b_on_an_80_gb_card_holds_eight_agents_and_a_long_prompt():
    assert fitted("qwen3-8b", 78 * GIB, 8).pool_pages > 8 * pages_for(8_500) + pages_for(16_500)


def test_a_cpu_gives_the_pool_less_of_its_memory_than_a_gpu():
    on_cpu, on_gpu = (fitted("llama-3.2-1b", 32 * GIB, 8, device) for device in (find_device("cpu"), H100))
    assert fitted("llama-3.2-1b", 32 * GIB, 1).pool_pages < on_cpu.pool_pages < on_gpu.pool_pages


def test_an_explicit_context_needs_room_for_only_one_sequence():
    cut = fitted("llama-3.2-1b", 6 * GIB, 1)
    assert fit_context("m", replace(cut, max_batch=8), 0, False).pool_pages == cut.pool_pages
    with pytest.raises(KogtuneError, match=f"has memory for a context of {cut.max_context:,}"):
        fit_context("m", replace(cut, max_context=cut.max_context + 1), 0, False)


def test_the_estimate_is_what_the_pool_allocates(model):
    backend, reference = load(model("mini-qwen2"), max_context=100, max_batch=3)
    cache, placement = reference.ranks[0].cache, backend.placement
    assert sum(it.nbytes for it in (cache.keys, cache.values, cache.cos, cache.sin)) == placement.cache_bytes(
        "bfloat16"
    )
    assert placement.pool_pages == 1 + 3 * placement.cache_layout.tables * (2 + 1)


def tensor_bytes(value):
    if isinstance(value, torch.Tensor):
        return value.nbytes
    parts = vars(value).values() if is_dataclass(value) else value if isinstance(value, tuple) else ()
    return sum(map(tensor_bytes, parts))


@pytest.mark.parametrize("held", FORMATS, ids=lambda held: held.name)
@pytest.mark.parametrize(("shape", "ranks"), [("qwen3-8b", 1), ("qwen3-32b", 8), ("smollm2-135m", 3)])
def test_the_estimate_is_what_a_ranks_packed_weights_allocate(shape, ranks, held):
    placement = Placement(spec := packed_as(read_spec(SHAPES[shape]), held), (H100,) * ranks, 256, 80 * GIB)
    assert rank_weight_bytes(placement) == tensor_bytes(Weights.allocate(spec, placement.sharding, 0, "meta"))


def refusal(spec, free_bytes, context=None, ranks=1):
    """Return the error for a model that doesn't fit, or "" if it does."""
    try:
        fit_context("m", Placement(spec, (H100,) * ranks, context or spec.context, free_bytes), 0, context is None)
    except KogtuneError as error:
        return str(error)
    return ""


@settings(max_examples=40)
@given(st.integers(4 * GIB, 80 * GIB), st.sampled_from([None, 4096, 40960]), st.sampled_from([1, 2]))
def test_a_refusal_names_the_most_accurate_format_that_fits_and_no_other(free, context, ranks):
    spec = read_spec(SHAPES["qwen3-32b"])
    errors = {kind: refusal(rounded_spec(spec, kind), free, context, ranks) for kind in ("fp8", "int4")}
    fitting = [kind for kind, error in errors.items() if not error]
    for error in filter(None, (refusal(spec, free, context, ranks), *errors.values())):
        assert re.findall(r"--quantize (\w+)", error) == fitting[:1]


def test_a_32b_fits_a_48_gb_card_in_fp8_and_a_24_gb_card_in_int4():
    spec = read_spec(SHAPES["qwen3-32b"])
    assert "with --quantize fp8, it would fit" in refusal(spec, 44 * GIB, 4096)
    assert "with --quantize int4, the 16-bit model would fit" in refusal(rounded_spec(spec, "fp8"), 23 * GIB, 4096)
