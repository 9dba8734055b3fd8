"""`kogtune bench`: decode speed as a caller sees it, beside the memory ceiling measured in the same run."""

import logging
import time
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

from kogtune.bench.placements import compare_placements
from kogtune.bench.trace import trace_decode
from kogtune.bench.workload import Workload
from kogtune.db.store import Store
from kogtune.engine.errors import first_line
from kogtune.engine.kvcache.cache import bytes_per_position
from kogtune.engine.loader.target import Options, Target, resolve
from kogtune.engine.model.spec import DTYPE_BYTES
from kogtune.engine.runtime.core import EngineCore
from kogtune.engine.runtime.request import make_request
from kogtune.engine.runtime.stream import Stream
from kogtune.engine.sampling.params import SamplingParams
from kogtune.engine.tuning.reporter import decode_speed
from kogtune.engine.tuning.selection import Tunings
from kogtune.probes.identity import conditions
from kogtune.probes.measure import measure_bandwidth
from kogtune.probes.results import Bandwidth

log = logging.getLogger("kogtune")


def bench(
    options: Options, store: Store, workload: Workload, runs: int, baseline: bool, placement: bool, trace: Path | None
) -> dict[str, Any]:
    """Return the figures that `kogtune bench --json` prints."""
    started = time.perf_counter()
    target = resolve(replace(options, max_context=options.max_context or workload.context))
    target.require_context(workload.context, f"{workload.prompt_tokens:,} tokens in and {workload.new_tokens:,} out")
    spec, device = target.placement.spec, target.placement.device
    resolved = time.perf_counter()
    tunings = Tunings(target, store)
    target, choice = tunings.target, tunings.choose(workload.context)
    lookup_ms = (time.perf_counter() - resolved) * 1e3
    figures = _time_engine(target, store, workload, runs, started)

    # The engine has been freed, so there is memory for the bandwidth probe.
    bandwidths = [measure_bandwidth(each) for each in target.placement.distinct_devices]
    rates = [bandwidth.read_gb_per_s for bandwidth in bandwidths if isinstance(bandwidth, Bandwidth)]
    ceiling = sum(rates) if len(rates) == len(bandwidths) else None
    values = spec.dims.streamed_parameters + spec.dims.cached_values(workload.prompt_tokens + workload.new_tokens // 2)
    bytes_per_token = _here(values * DTYPE_BYTES[target.backend.compute_dtype(choice.config, spec)], target)
    if options.rehearsal:  # a rehearsal's prefill leaves out the links, so its time means nothing
        figures |= dict.fromkeys(("first_token_ms", "cold_first_token_ms"))
    return {
        "model": target.source.name,
        "random_weights": target.source.random_weights,
        "dtype": spec.dtype,
        "device": device.name,
        "devices": target.placement.addresses,
        "lanes": target.placement.lanes_key,
        "projection": options.rehearsal is not None,
        "driver": device.driver,
        "backend": target.backend.name,
        "version": target.backend.version(),
        "config_source": choice.source,
        **asdict(workload),
        **figures,
        "lookup_ms": lookup_ms,
        "bytes_per_token": bytes_per_token,
        "ceiling_gb_per_s": ceiling,
        "ceiling_fraction": ceiling and figures["tokens_per_s"] * bytes_per_token / (ceiling * 1e9),
        "trace": trace_decode(target, choice.config, workload, trace) if trace else None,
        "baseline": _baseline(target, workload, runs) if baseline else None,
        "placement": compare_placements(target, choice.config, store, workload, runs) if placement else None,
    }


def _time_engine(target: Target, store: Store, workload: Workload, runs: int, started: float) -> dict[str, Any]:
    spec, device = target.placement.spec, target.placement.device
    core = EngineCore(target, store)
    ready_s = time.perf_counter() - started
    prompt = workload.prompt(spec.dims.vocab)

    def run(number: int) -> tuple[float, float]:
        """Return the milliseconds to the first token, and the tokens/s from there, as the stream's reader sees them."""
        greedy, key = SamplingParams(temperature=0.0), str(number)  # a new cache key makes every run prefill
        request = make_request(target, prompt, workload.new_tokens, greedy, ignore_end=True, cache_key=key)
        submitted = time.perf_counter()
        times = [time.perf_counter() for _ in Stream(core, request)]
        return (times[0] - submitted) * 1e3, decode_speed(times) if len(times) > 1 else 0.0

    (cold_first_token_ms, _), *warm = map(run, range(runs + 1))
    speeds = [speed for _, speed in warm]
    peaks = map(torch.cuda.max_memory_reserved, set(target.placement.addresses))
    return {
        "config": asdict(core.backend.config),
        "tokens_per_s": median(speeds),
        "runs": speeds,
        "first_token_ms": median(first_token_ms for first_token_ms, _ in warm),
        "cold_first_token_ms": cold_first_token_ms,
        "ready_s": ready_s,
        "mapping_ms": core.backend.mapping_ms,
        "conditions": asdict(conditions(device)),
        "weight_bytes": _here(spec.weight_bytes, target),
        "cache_bytes": _here(target.placement.max_context * bytes_per_position(spec, DTYPE_BYTES[spec.dtype]), target),
        "peak_gpu_bytes": sum(peaks) if device.is_gpu else None,
    }


def _here(whole_bytes: int, target: Target) -> int:
    """Return the part of `whole_bytes` that is on the devices. A rehearsal holds only its first rank."""
    return whole_bytes * len(target.placement.devices) // target.placement.sharding.ranks


def _baseline(target: Target, workload: Workload, runs: int) -> dict[str, Any]:
    if target.placement.spec.dims.delay:
        return {"reason": "transformers has no Laneformer"}
    from kogtune.bench.baseline import measure_baseline  # transformers takes seconds to import

    log.info("Timing transformers, which may compile for some minutes.")
    try:
        return asdict(measure_baseline(target, workload, runs))
    except Exception as error:  # a failure in transformers must not lose our own figures
        return {"reason": f"failed: {first_line(error)}"}
