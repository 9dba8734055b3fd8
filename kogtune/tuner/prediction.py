"""Predicts a model's tokens/s from the probes alone, and says whether bandwidth or synchronisation limits it.

*Stream* is the time to read the weights and the KV cache from memory. *Sync* is the time for each layer's chain of
phases, where every phase waits for the previous one and then consumes its tiles of weights or KV. The probes give the
bandwidth, the clock rate and the cost of an exchange between CTAs. The cycle counts of the kernels' own code were
fitted to the benchmarks' rows on Hopper; docs/probes.md has the method.
"""

from dataclasses import dataclass
from typing import Any, Literal

from kogtune.db.records import Parameters
from kogtune.engine.backends.monokernel import MonokernelBackend
from kogtune.engine.loader.target import Target
from kogtune.engine.model.spec import DTYPE_BYTES
from kogtune.kernels.common.parameters import WEIGHT_BYTES
from kogtune.kernels.dimensions import Dimensions, ceil_div
from kogtune.kernels.plan import Plan
from kogtune.kernels.tiled import Tiled
from kogtune.probes.results import Bandwidth, Latency, Measurements, Skipped


@dataclass(frozen=True)
class _KernelCosts:
    """The fitted costs of a kernel's own code on one SM."""

    phase_cycles: float  # the fixed cost of a phase, not counting the exchange
    batched_phase_cycles: float  # the same in the batched build
    key_bytes_per_cycle: float  # how fast attention reads KV that isn't streamed
    ring_bytes_per_cycle: float | None  # how fast tiles in the ring are consumed; None for a kernel with no ring


_KERNEL_COSTS = {"hopper": _KernelCosts(400, 1200, 14, 21), "portable": _KernelCosts(1600, 7000, 14, None)}
_PHASES_TO_ROUTE = 4  # attention, the output projection, the router and the choice each wait for an exchange
# Fitted: memory also idles while the experts' first tiles are on their way, and while the slowest CTAs finish theirs.
_EXPERT_RAMP_CYCLES = 7000
_PRELOADED_SPEED_UP = 2  # of consuming a matrix's tiles; its phase also has no fixed cost
_FOUR_BIT_SLOWDOWN = 1.3  # a 4-bit tile has more values to unpack, so it takes this much longer to consume
# Memory idles for these shares of the time to read all weights, and of the time to read packed ones.
_STALL, _PACKED_STALL = 0.05, 0.07
# It also idles this long in each phase of a batch, and for each of a CTA's DeltaNet heads.
_BATCH_STALL_CYCLES, _DELTA_STALL_CYCLES = 1400, 11_000
_UNPACKED_WEIGHTS_PER_CYCLE = 42  # without a ring, memory idles while a CTA unpacks


@dataclass(frozen=True)
class Prediction:
    """All sequences' predicted speed, and the parts of a step. `kogtune lookup --json` prints these fields."""

    tokens_per_s: float
    limit: Literal["stream", "sync"]
    stream_us: float  # reading the weights, and moving any DeltaNet state
    sync_us: float
    attention_us: float  # reading the KV cache
    routing_us: float = 0.0  # the ring's wait for the routers, without which it can't know which experts to read
    stall_us: float = 0.0  # memory's other idle time, as for unpacking, a batch's phases and DeltaNet's heads


def predict(target: Target, config: Any, probes: Measurements | Skipped, context: int) -> Prediction | Skipped:
    """Predict the speed of `config` at `context` with a full batch, or return why it can't be predicted."""
    placement = target.placement
    if issubclass(target.backend, MonokernelBackend) != placement.device.is_gpu:
        return Skipped("only a monokernel on a GPU, and torch on a CPU, are predicted")
    if placement.spec.dims.packed and not placement.device.is_gpu:
        return Skipped("a CPU spends its time unpacking quantised weights, which no probe measures")
    if placement.sharding.lanes > 1:
        return Skipped("only a model on one lane is predicted; use `kogtune bench` to time or rehearse several")
    if isinstance(probes, Skipped):
        return probes
    context = min(context, placement.max_context)
    if issubclass(target.backend, MonokernelBackend):
        plan, batched = target.backend.build(config, placement).plan, target.backend.batch_rows(placement) > 1
        prediction = _on_gpu(target.backend.name, plan, batched, config, probes, context, target.tuned_batch)
    else:
        prediction = _on_cpu(placement.spec.dims, config, probes, context)
    return prediction or Skipped("the latest probe lacks a measurement that the prediction needs; run `kogtune probe`")


def predicted_speed(target: Target, probes: Measurements, context: int, parameters: Parameters) -> float | None:
    """Return the tokens/s of a config as the store holds it, or None if it is illegal or can't be predicted."""
    if not target.backend.is_legal(parameters, target.placement):
        return None
    prediction = predict(target, target.backend.config_type(**parameters), probes, context)
    return None if isinstance(prediction, Skipped) else prediction.tokens_per_s


def exchange_costs_us(probes: Measurements, kernel: str, copies: int) -> dict[str, float]:
    """Return the probed latency of one exchange between CTAs for each protocol, with memory under load."""
    measured = () if isinstance(probes.exchange, Skipped) else probes.exchange
    if all(cost.kernel != kernel for cost in measured):  # on Blackwell, only the portable kernel's is probed
        kernel = "portable"
    wanted = kernel, True, "none" if copies == 1 else "near"
    return {cost.protocol: cost.latency_us for cost in measured if (cost.kernel, cost.loaded, cost.placement) == wanted}


def layer_phases(dims: Dimensions) -> int:
    """Count the phases that a step runs in all of its layers."""
    return sum(len(module.phases) * len(module.layers) for module in dims.layer.modules)


def cpu_token_times_us(streamed_bytes: int, dims: Dimensions, probes: Measurements) -> dict[int, tuple[float, float]]:
    """Return one token's (stream, sync) times for each probed number of threads."""
    if isinstance(probes.bandwidth, Skipped) or isinstance(probes.sync, Skipped):
        return {}
    rates, forks = dict(probes.bandwidth.curve), layer_phases(dims)
    return {
        cost.participants: (streamed_bytes / rates[cost.participants] / 1e3, forks * cost.latency_us)
        for cost in probes.sync
    }


def _on_gpu(
    kernel: str, plan: Plan, batched: bool, config: Any, probes: Measurements, context: int, sequences: int
) -> Prediction | None:
    """`batched` says that the build is the batched one, which `hopper` also uses for one quantised sequence."""
    exchanges = exchange_costs_us(probes, kernel, 1) | exchange_costs_us(probes, kernel, config.copies)
    if not (isinstance(probes.bandwidth, Bandwidth) and isinstance(probes.latency, Latency) and exchanges):
        return None
    dims, costs, cycles_per_us = plan.dims, _KERNEL_COSTS[kernel], probes.latency.clock_mhz
    bytes_per_us = probes.bandwidth.read_gb_per_s * 1e3
    head_bytes = dims.head.bytes(WEIGHT_BYTES)
    experts = dims.experts.expected_distinct(sequences) if dims.experts else None
    layers_bytes = dims.streamed_bytes(WEIGHT_BYTES, experts) - head_bytes

    phase_cycles = costs.batched_phase_cycles if batched else costs.phase_cycles
    phase_us = exchanges[config.protocol] + phase_cycles / cycles_per_us
    state_bytes = 2 * sequences * dims.state_bytes(WEIGHT_BYTES)  # it is read and written
    stream_us = (layers_bytes + head_bytes + state_bytes) / bytes_per_us
    cache_us = sequences * dims.cached_values(context) * WEIGHT_BYTES / bytes_per_us
    by_group = batched or context >= config.stream_positions
    busiest_cta_bytes, merges = _attention_work(plan, config, context, sequences, by_group)
    sync_us = (layer_phases(dims) + merges * len(dims.attention_layers) + 2) * phase_us  # 2 for the head and argmax
    attention_us = busiest_cta_bytes / costs.key_bytes_per_cycle / cycles_per_us
    # How many of each packed matrix a step reads, and so unpacks.
    packed = [(it, len(it.layers) * ((experts or 1) if it.routed else 1)) for it in plan.matrices if it.format]
    if costs.ring_bytes_per_cycle is None:
        weights = sum(count * matrix.parameters for matrix, count in packed)
        stall_us = weights / plan.ctas / _UNPACKED_WEIGHTS_PER_CYCLE / cycles_per_us
        parts = stream_us, sync_us, max(attention_us, cache_us), 0.0, stall_us
        return _prediction(sum(parts), sequences, *parts)

    # The ring keeps loading while CTAs wait, so a token takes the longer of stream and sync. The LM head has no waits
    # to overlap its reads with, so they count in both.
    ring_bytes_per_us = costs.ring_bytes_per_cycle * cycles_per_us
    consumed_bytes = layers_bytes + sum(count * _extra_four_bit_bytes(matrix) for matrix, count in packed)
    sync_us += consumed_bytes / plan.ctas / ring_bytes_per_us + head_bytes / bytes_per_us
    for matrix in (it for it in plan.matrices if it.preloaded):
        saved_us = matrix.bytes(WEIGHT_BYTES) / plan.ctas / ring_bytes_per_us * (1 - 1 / _PRELOADED_SPEED_UP)
        sync_us -= len(matrix.layers) * (saved_us + phase_cycles / cycles_per_us)
    chain_us = (_PHASES_TO_ROUTE + dims.branch_norms + merges) * phase_us + _EXPERT_RAMP_CYCLES / cycles_per_us
    routing_us = _routing_us(plan, chain_us, config.ring_kib * 1024, bytes_per_us, ring_bytes_per_us)
    packed_us = sum(count * matrix.bytes(WEIGHT_BYTES) for matrix, count in packed) / bytes_per_us
    busy_us = _stall_cycles(plan, sequences) / cycles_per_us
    stall_us = _STALL * stream_us + _PACKED_STALL * packed_us + busy_us
    sync_us += busy_us if sequences > 1 else 0
    memory_us = stream_us + routing_us + stall_us
    if by_group:
        attention_us, sync_us = cache_us, sync_us + busiest_cta_bytes / ring_bytes_per_us
    step_us = max(memory_us + attention_us, sync_us) if by_group else max(memory_us, sync_us) + attention_us
    return _prediction(step_us, sequences, stream_us, sync_us, attention_us, routing_us, stall_us)


def _attention_work(plan: Plan, config: Any, context: int, sequences: int, by_group: bool) -> tuple[float, float]:
    """Return the KV bytes that the busiest CTA reads, and the share of layers in which split-KV adds a phase."""
    dims, busiest_cta_bytes, merges = plan.dims, 0.0, 0.0
    for shape in plan.attentions:
        heads, most_splits = (shape.kv_heads, shape.group_splits) if by_group else (shape.heads, shape.head_splits)
        splits = min(ceil_div(context, config.split_positions // shape.key_loads), most_splits)
        split_bytes = dims.cached_values(context, shape) * WEIGHT_BYTES / (shape.kv_heads * splits)
        busiest_cta_bytes += split_bytes * ceil_div(sequences * heads * splits, plan.ctas)
        merges += ((by_group and plan.has_ring) or splits > 1) * len(shape.layers) / len(dims.attention_layers)
    return busiest_cta_bytes, merges


def _extra_four_bit_bytes(matrix: Tiled) -> float:
    """Return the bytes that stand for a 4-bit matrix's slower unpacking, with its width rounded up to whole tiles."""
    if matrix.format is None or matrix.format.bits != 4:
        return 0.0
    padding = matrix.tile_columns * matrix.tile_width / matrix.width
    return matrix.bytes(WEIGHT_BYTES) * (_FOUR_BIT_SLOWDOWN * padding - 1)


def _stall_cycles(plan: Plan, sequences: int) -> int:
    """Return how long the ring runs dry in a step for a batch's longer phases, and for the delta rule."""
    cycles = _BATCH_STALL_CYCLES * layer_phases(plan.dims) * (sequences > 1)
    if net := plan.dims.deltanet:
        cycles += _DELTA_STALL_CYCLES * len(net.layers) * ceil_div(sequences * net.value_heads, plan.ctas)
    return cycles


def _routing_us(plan: Plan, chain_us: float, ring_bytes: int, bytes_per_us: float, ring_bytes_per_us: float) -> float:
    """Return how long memory idles in a step because the experts aren't chosen yet.

    In a sparse layer, the phases from the QKV matrix to the choice, and the experts' ramps, take `chain_us`. Memory can
    fill the rings with the output projection meanwhile, but the chain then has to consume those tiles too. `ring_bytes`
    and `ring_bytes_per_us` are one CTA's.
    """
    if plan.dims.experts is None:
        return 0.0
    out = next(matrix for matrix in plan.dims.matrices if matrix.name == f"{plan.attentions[0].prefix}out")
    held = min(out.bytes(WEIGHT_BYTES) / plan.ctas, ring_bytes)
    idle_us = chain_us + held / ring_bytes_per_us - held * plan.ctas / bytes_per_us
    return len(plan.dims.experts.layers) * max(idle_us, 0.0)


def _on_cpu(dims: Dimensions, config: Any, probes: Measurements, context: int) -> Prediction | None:
    times = cpu_token_times_us(dims.streamed_parameters * DTYPE_BYTES[config.compute_dtype], dims, probes)
    if not times:
        return None
    stream_us, sync_us = times[min(times, key=lambda threads: abs(threads - config.threads))]
    attention_us = stream_us * dims.cached_values(context) / dims.streamed_parameters
    return _prediction(stream_us + sync_us + attention_us, 1, stream_us, sync_us, attention_us)


def _prediction(
    step_us: float, sequences: int, stream_us: float, sync_us: float, attention_us: float, *idle_us: float
) -> Prediction:
    limit: Literal["stream", "sync"] = "stream" if stream_us + attention_us + sum(idle_us) >= sync_us else "sync"
    return Prediction(sequences * 1e6 / step_us, limit, stream_us, sync_us, attention_us, *idle_us)
