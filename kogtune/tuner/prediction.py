"""A model's tokens/s from the probes alone, and which of the two limits it meets.

*Stream* is the time to read the weights and the KV cache. *Sync* is the chain of phases in each layer, each of which
waits for the last and uses up its tiles, the cache's among them. The probes give the bandwidth, the clock and the
exchange's cost. The rest is how many cycles the kernels' own code takes, which was fitted to benchmarks on Hopper;
docs/probes.md has the method.
"""

from dataclasses import dataclass
from typing import Any, Literal

from kogtune.engine.backends.monokernel import MonokernelBackend
from kogtune.engine.loader.target import Target
from kogtune.engine.model.spec import DTYPE_BYTES
from kogtune.kernels.common.parameters import WEIGHT_BYTES
from kogtune.kernels.common.tracing import LAYER_PHASES
from kogtune.kernels.dimensions import Dimensions, ceil_div
from kogtune.kernels.plan import Plan
from kogtune.probes.results import Bandwidth, Latency, Measurements, Skipped

PHASES_PER_LAYER = len(LAYER_PHASES)


@dataclass(frozen=True)
class _KernelCosts:
    """On one SM."""

    phase_cycles: float  # besides the exchange
    key_bytes_per_cycle: float
    ring_bytes_per_cycle: float | None  # how fast tiles that have arrived are used up; None with no ring


_KERNEL_COSTS = {"hopper": _KernelCosts(400, 14, 20), "portable": _KernelCosts(2300, 14, None)}


@dataclass(frozen=True)
class Prediction:
    tokens_per_s: float
    limit: Literal["stream", "sync"]
    stream_us: float  # of the weights, for each token
    sync_us: float
    attention_us: float  # reading the KV cache


def predict(target: Target, config: Any, probes: Measurements | Skipped, context: int) -> Prediction | Skipped:
    if issubclass(target.backend, MonokernelBackend) != target.placement.device.is_gpu:
        return Skipped("only a monokernel on a GPU, and torch on a CPU, are predicted")
    if target.placement.sharding.lanes > 1:
        return Skipped("only one lane is predicted; `kogtune bench` times several, and rehearses more")
    if isinstance(probes, Skipped):
        return probes
    context = min(context, target.placement.max_context)
    if issubclass(target.backend, MonokernelBackend):
        plan = target.backend.build(config, target.placement).plan
        prediction = _on_gpu(target.backend.name, plan, config, probes, context)
    else:
        prediction = _on_cpu(target.placement.spec.dims, config, probes, context)
    return prediction or Skipped("the latest probe lacks a figure that it takes; run `kogtune probe`")


def exchange_costs_us(probes: Measurements, kernel: str, copies: int) -> dict[str, float]:
    """By protocol, while memory streams."""
    wanted = kernel, True, "none" if copies == 1 else "near"
    measured = () if isinstance(probes.exchange, Skipped) else probes.exchange
    return {cost.protocol: cost.latency_us for cost in measured if (cost.kernel, cost.loaded, cost.placement) == wanted}


def cpu_token_times_us(streamed_bytes: int, dims: Dimensions, probes: Measurements) -> dict[int, tuple[float, float]]:
    """Stream and sync, for each number of threads."""
    if isinstance(probes.bandwidth, Skipped) or isinstance(probes.sync, Skipped):
        return {}
    rates, forks = dict(probes.bandwidth.curve), PHASES_PER_LAYER * dims.layers
    return {
        cost.participants: (streamed_bytes / rates[cost.participants] / 1e3, forks * cost.latency_us)
        for cost in probes.sync
    }


def _on_gpu(kernel: str, plan: Plan, config: Any, probes: Measurements, context: int) -> Prediction | None:
    exchanges = exchange_costs_us(probes, kernel, 1) | exchange_costs_us(probes, kernel, config.copies)
    if not (isinstance(probes.bandwidth, Bandwidth) and isinstance(probes.latency, Latency) and exchanges):
        return None
    dims, costs, cycles_per_us = plan.dims, _KERNEL_COSTS[kernel], probes.latency.clock_mhz
    bytes_per_us = probes.bandwidth.read_gb_per_s * 1e3
    head_bytes = dims.head.parameters * WEIGHT_BYTES
    layers_bytes = dims.streamed_parameters * WEIGHT_BYTES - head_bytes

    phase_us = exchanges[config.protocol] + costs.phase_cycles / cycles_per_us
    sync_us = (PHASES_PER_LAYER * dims.layers + 2) * phase_us  # with the head and the election
    stream_us = (layers_bytes + head_bytes) / bytes_per_us
    cache_bytes = dims.cached_values(context) * WEIGHT_BYTES
    splits = min(context // config.split_positions + 1, plan.head_splits)
    key_bytes = cache_bytes / dims.kv_heads / splits * ceil_div(dims.heads * splits, plan.ctas)
    attention_us = key_bytes / costs.key_bytes_per_cycle / cycles_per_us
    streams_cache = plan.streamed_splits > 0 and context >= config.stream_positions
    sync_us += (streams_cache or splits > 1) * dims.layers * phase_us  # the splits' merge
    if costs.ring_bytes_per_cycle is None:
        return _prediction(stream_us + sync_us + attention_us, stream_us, sync_us, attention_us)
    # The stream runs on through every wait, so the slower of the two sets the pace. The head has no waits to hide in.
    ring_bytes_per_us = costs.ring_bytes_per_cycle * cycles_per_us
    sync_us += layers_bytes / plan.ctas / ring_bytes_per_us + head_bytes / bytes_per_us
    if not streams_cache:
        return _prediction(max(stream_us, sync_us) + attention_us, stream_us, sync_us, attention_us)
    attention_us = cache_bytes / bytes_per_us
    splits_with_tiles = min(ceil_div(context, plan.tile_keys), plan.streamed_splits)
    sync_us += cache_bytes / (dims.kv_heads * splits_with_tiles) / ring_bytes_per_us
    return _prediction(max(stream_us + attention_us, sync_us), stream_us, sync_us, attention_us)


def _on_cpu(dims: Dimensions, config: Any, probes: Measurements, context: int) -> Prediction | None:
    times = cpu_token_times_us(dims.streamed_parameters * DTYPE_BYTES[config.compute_dtype], dims, probes)
    if not times:
        return None
    stream_us, sync_us = times[min(times, key=lambda threads: abs(threads - config.threads))]
    attention_us = stream_us * dims.cached_values(context) / dims.streamed_parameters
    return _prediction(stream_us + sync_us + attention_us, stream_us, sync_us, attention_us)


def _prediction(token_us: float, stream_us: float, sync_us: float, attention_us: float) -> Prediction:
    limit: Literal["stream", "sync"] = "stream" if stream_us + attention_us >= sync_us else "sync"
    return Prediction(1e6 / token_us, limit, stream_us, sync_us, attention_us)
