"""Tests of the GPU's prefill: its fused kernels, its padding and its CUDA graphs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kogtune.engine.errors import KogtuneError
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.reference import delta_ops
from kogtune.engine.reference.graphs import GraphedPrefill
from kogtune.engine.reference.padded import ChunkInputs, PaddedPrefill
from kogtune.kernels.paging import PAGE_SIZE
from tests.engine.reference.compiling import compiling_for
from tests.engine.reference.pools import check_paged_prefill, load
from tests.support.builds import CARDS
from tests.support.markers import slow_case


def test_the_padded_prefill_matches_the_reference_in_the_interpreter(model):
    names = "mini-qwen2", "mini-qwen3", "lanes-mini-early", "mini-granitemoe", "mini-qwen3.5"
    names += "mini-gpt-oss", "mini-gemma4-moe", "wide-heads"
    folders = map(model, names)
    command = sys.executable, "-m", "tests.engine.reference.interpreted", *folders
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert result.stdout == "checked 8 models\n", result.stderr


@pytest.mark.parametrize("name", ["mini-qwen3", slow_case("mini-ragged"), slow_case("mini-gemma4")])
def test_the_fused_kernels_compile_for_an_h100(model, monkeypatch, name):
    compiled = compiling_for("sm_90", monkeypatch)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", lambda queries, *_, **__: [queries, None])
    PaddedPrefill(load(model(name), max_context=100)[1], 32).run(32)
    assert {it.name for it in compiled if it.asm["cubin"]} == {
        "_rms_norm",
        "_swiglu",
        "_rope_and_cache",
        "_gather_pages",
    }


@pytest.mark.parametrize("architecture", ["sm_90", slow_case("sm_80"), slow_case("sm_89"), slow_case("sm_120")])
def test_the_delta_rule_compiles_within_each_cards_shared_memory(monkeypatch, architecture):
    compiled = compiling_for(architecture, monkeypatch)
    keys, values, gates = torch.empty(64, 16, 128), torch.empty(64, 48, 128), torch.empty(64, 48)
    delta_ops.delta_rule(keys, keys, values, gates, gates, torch.empty(48, 128, 128))
    assert compiled[0].metadata.shared <= CARDS[architecture].unit.shared_bytes


@pytest.mark.parametrize(("start", "pages"), [(63, [1]), (99, [1, 2])])
def test_a_chunk_that_overruns_its_pages_or_the_context_is_refused(model, start, pages):
    _, reference = load(model("mini-qwen3"), max_context=100)
    with pytest.raises(KogtuneError, match=f"no room for {start + 2} tokens"):
        ChunkInputs(reference.ranks[0].cache, 32).load(TokenRun([1, 2], start, [pages]), 32)


@pytest.fixture
def on_gpu(model):
    """`on_gpu(name, **options)` returns a model with room for two sequences of 1,500 tokens."""
    if torch.version.hip:
        pytest.skip("graphs prefill only on NVIDIA GPUs")
    return lambda name, **options: load(model(name), "cuda", max_context=1500, max_batch=2, **options)[1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        *((name, None) for name in ("qwen2", "qwen3", "mistral", "ragged", "one-kv-head", "lanes-eight-early")),
        ("ragged", "fp8"),
        ("lanes-eight-early", "int4"),
    ],
)
def test_graphs_match_sdpa_wherever_the_pages_are_and_whatever_the_pool_holds(on_gpu, name, quantize):
    """The first span of each size also compares an eager run with a replay, bit for bit."""
    reference = on_gpu(name, quantize=quantize)
    graphs, last = GraphedPrefill(reference, 512), reference.ranks[0].cache.capacity
    spans = [(0, 1), (0, 33), (63, 130), (70, last - 200), (last - 130, last), (last - 1, last)]
    check_paged_prefill(reference, graphs.prefill, spans, tolerance=0.02)
    assert graphs._graphs and not graphs._uncapturable


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "quantize"), [("granitemoe", None), ("qwen3-moe", "fp8")])
def test_graphs_capture_the_experts_and_follow_each_chunks_routing(on_gpu, name, quantize):
    """A capture fails if the host waits for the GPU. The tolerance allows for near ties that go the other way."""
    reference = on_gpu(name, quantize=quantize)
    graphs = GraphedPrefill(reference, 512)
    check_paged_prefill(reference, graphs.prefill, [(0, 300), (70, 1000)], tolerance=0.06)
    assert list(graphs._graphs) == [512] and not graphs._uncapturable


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt-oss", "gemma4", "gemma4-moe"])
def test_graphs_have_sinks_and_heads_of_512(on_gpu, name):
    reference = on_gpu(name)
    graphs = GraphedPrefill(reference, 512)
    check_paged_prefill(reference, graphs.prefill, [(0, 300), (70, 1000)], tolerance=0.06)
    assert list(graphs._graphs) == [512] and not graphs._uncapturable


@pytest.mark.gpu
def test_graphs_carry_a_state_from_chunk_to_chunk_and_fill_the_mtp_heads_cache(on_gpu):
    """Five layers' roundings add up to more than those of the two-layer models above."""
    reference = on_gpu("qwen3.5")
    graphs = GraphedPrefill(reference, 512)
    check_paged_prefill(reference, graphs.prefill, [(0, 1), (0, 33), (1, 3), (70, 1300)], tolerance=0.04)
    assert graphs._graphs and not graphs._uncapturable


@pytest.mark.gpu
def test_warming_up_captures_every_size_and_writes_only_the_null_page(on_gpu):
    reference = on_gpu("qwen2")
    graphs, cache = GraphedPrefill(reference, 512), reference.ranks[0].cache
    graphs.warm_up()
    assert sorted(graphs._graphs) == [32, 64, 128, 256, 512]
    assert cache.keys[:, :, PAGE_SIZE:].isnan().all() and cache.values[:, :, PAGE_SIZE:].isnan().all()
    check_paged_prefill(reference, graphs.prefill, [(100, 700)], tolerance=0.02)
