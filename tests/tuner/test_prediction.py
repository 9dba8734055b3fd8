"""How the prediction responds to the probes' figures. The benchmarks check how accurate it is."""

from dataclasses import replace

import pytest

from kogtune.engine.backends.registry import BACKENDS
from kogtune.engine.loader.rounding import rounded_spec
from kogtune.engine.loader.target import Target
from kogtune.probes.results import Skipped
from kogtune.tuner.prediction import predict
from tests.benchmarks.replay import PROBES, placement_of


def predicted(shape, backend="hopper", context=160, copies=1, max_batch=1, quantize=None, **probes):
    placement = replace(placement_of(shape), max_context=32768, max_batch=max_batch)
    if quantize:
        placement = replace(placement, spec=rounded_spec(placement.spec, quantize))
    target = Target(None, placement, BACKENDS[backend], (), None)
    config = target.backend.default_config(placement)
    return predict(target, replace(config, copies=copies) if copies > 1 else config, replace(PROBES, **probes), context)


@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_relaxing_the_reported_limit_gains_the_most_speed(backend):
    faster_memory = replace(PROBES.bandwidth, read_gb_per_s=1.2 * PROBES.bandwidth.read_gb_per_s)
    faster_sync = tuple(replace(cost, latency_us=cost.latency_us / 2) for cost in PROBES.exchange)
    for shape, limit in [("qwen3-32b", "stream"), ("smollm2-135m", "sync")]:
        usual = predicted(shape, backend)
        speeds = {
            "stream": predicted(shape, backend, bandwidth=faster_memory).tokens_per_s,
            "sync": predicted(shape, backend, exchange=faster_sync).tokens_per_s,
        }
        assert usual.limit == limit == max(speeds, key=speeds.get)
        assert speeds[limit] > 1.1 * usual.tokens_per_s
        assert usual.tokens_per_s < 1e6 / usual.stream_us


def test_a_longer_context_is_slower_and_chiplet_copies_are_faster():
    usual = predicted("qwen3-0.6b").tokens_per_s
    assert predicted("qwen3-0.6b", context=8000).tokens_per_s < usual < predicted("qwen3-0.6b", copies=2).tokens_per_s


@pytest.mark.parametrize("missing", ["bandwidth", "latency", "exchange"])
def test_a_missing_measurement_gives_no_prediction(missing):
    assert "kogtune probe" in predicted("qwen3-0.6b", **{missing: Skipped("failed")}).reason


def test_with_several_long_contexts_even_a_small_model_is_limited_by_bandwidth():
    limits = [predicted("smollm2-135m", "portable", context, max_batch=8).limit for context in (160, 32000)]
    assert limits == ["sync", "stream"]


def test_streamed_kv_is_read_at_the_same_bandwidth_as_weights():
    short, long = (predicted("llama-3.1-8b", context=context) for context in (1000, 31000))
    added_bytes = 30000 * 32 * 8 * 128 * 2 * 2
    added_s = 1 / long.tokens_per_s - 1 / short.tokens_per_s
    assert added_bytes / added_s / 1e9 == pytest.approx(PROBES.bandwidth.read_gb_per_s)


@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_a_batch_shares_the_weights_and_reads_every_sequences_kv(backend):
    one, short, long = (
        predicted("llama-3.1-8b", backend, context, max_batch=size) for context, size in [(32, 1), (32, 8), (8192, 8)]
    )
    assert short.stream_us == one.stream_us
    assert 7 * one.tokens_per_s < short.tokens_per_s < 8 * 1e6 / one.stream_us
    cache_bytes = 8 * 8192 * 32 * 8 * 128 * 2 * 2
    assert long.tokens_per_s <= 8 * 1e6 / (one.stream_us + cache_bytes / PROBES.bandwidth.read_gb_per_s / 1e3) * 1.001


@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_a_quantised_model_streams_its_codes_its_scales_and_a_16_bit_head(backend):
    layers, head = 32 * 4096 * (6144 + 4096 + 3 * 14336), 2 * 128256 * 4096
    for quantize, weight_bytes in [("fp8", 1), ("int4", 0.5 + 2 / 128)]:
        read = predicted("llama-3.1-8b", backend, quantize=quantize).stream_us * PROBES.bandwidth.read_gb_per_s * 1e3
        assert read == pytest.approx(layers * weight_bytes + head, rel=1e-3)


def test_hopper_streams_a_quantised_models_kv_at_any_context():
    cache_bytes = 32 * 32 * 8 * 128 * 2 * 2
    attention_us = predicted("llama-3.1-8b", context=32, quantize="fp8").attention_us
    assert attention_us == pytest.approx(cache_bytes / PROBES.bandwidth.read_gb_per_s / 1e3)


def test_streamed_kv_adds_no_sync_time_until_the_splits_run_out():
    few, many, more = (predicted("smollm2-135m", context=context).sync_us for context in (256, 2048, 32000))
    assert few == pytest.approx(many)
    assert more > few


@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_a_step_streams_only_the_experts_that_its_tokens_choose(backend):
    one, eight = (predicted("qwen3-30b-a3b", backend, max_batch=size) for size in (1, 8))
    bytes_per_us, expert_bytes = PROBES.bandwidth.read_gb_per_s * 1e3, 48 * 3 * 768 * 2048 * 2
    assert one.stream_us * bytes_per_us == pytest.approx(6.08e9, rel=2e-3)
    more_experts = (eight.stream_us - one.stream_us) * bytes_per_us / expert_bytes
    assert 8 + more_experts == pytest.approx(128 * (1 - (15 / 16) ** 8))


def test_the_ring_idles_for_the_exchanges_before_each_router_has_chosen():
    slower = tuple(replace(cost, latency_us=cost.latency_us + 1) for cost in PROBES.exchange)
    usual, slowed = (predicted("qwen3-30b-a3b", context=1000, exchange=it) for it in (PROBES.exchange, slower))
    assert slowed.routing_us - usual.routing_us == pytest.approx(48 * 5)
    assert slowed.sync_us - usual.sync_us == pytest.approx(48 * (7 + 1) + 2)
    parts_us = usual.stream_us + usual.attention_us + usual.routing_us + usual.stall_us
    assert 1e6 / usual.tokens_per_s == pytest.approx(parts_us)
    assert predicted("qwen3-8b").routing_us == predicted("qwen3-30b-a3b", "portable").routing_us == 0


def test_unpacking_a_batch_and_deltanet_each_add_a_stall():
    plain = predicted("qwen3-8b")
    assert predicted("qwen3-8b", "portable").stall_us == 0
    stalled = (
        predicted("qwen3-8b", quantize="int4"),
        predicted("qwen3-8b", "portable", quantize="int4"),
        predicted("qwen3-8b", max_batch=8),
        predicted("qwen3.5-27b"),
    )
    assert all(plain.stall_us / plain.stream_us < it.stall_us / it.stream_us < 1 for it in stalled)


def test_with_faster_memory_int4_is_limited_by_unpacking_before_fp8_is():
    faster = replace(PROBES.bandwidth, read_gb_per_s=1.35 * PROBES.bandwidth.read_gb_per_s)
    limits = [predicted("qwen3-32b", quantize=it, bandwidth=faster).limit for it in ("fp8", "int4")]
    assert limits == ["stream", "sync"]


def test_torch_on_a_gpu_is_not_predicted():
    assert isinstance(predicted("qwen3-0.6b", "torch"), Skipped)


def test_lookup_predicts_once_there_is_a_probe_and_never_probes(kogtune, kogtune_json, db):
    assert "kogtune probe" in kogtune_json("lookup", "shape:qwen3-8b")["prediction"]["reason"]
    assert not db.exists()
    kogtune("probe", "--quick")
    prediction = kogtune_json("lookup", "shape:qwen3-8b")["prediction"]
    limit = {"stream": "memory bandwidth", "sync": "synchronisation"}[prediction["limit"]]  # a busy CPU may give either
    line = f"{prediction['tokens_per_s']:,.1f} tokens/s at context 1, limited by {limit}"
    assert line in kogtune("lookup", "shape:qwen3-8b").stdout
    db.write_bytes(b"damaged")
    assert "can't be read" in kogtune_json("lookup", "shape:qwen3-8b")["prediction"]["reason"]
