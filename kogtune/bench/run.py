"""`kogtune bench`: decode speed as a caller sees it, beside the memory ceiling measured in the same run."""

import logging
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from kogtune.bench.ceiling import bytes_per_token, measure_gb_per_s, on_devices
from kogtune.bench.drafts import time_drafts
from kogtune.bench.experts import experts_per_step
from kogtune.bench.placements import compare_placements
from kogtune.bench.trace import trace_decode
from kogtune.bench.workload import Workload
from kogtune.db.store import Store
from kogtune.engine.errors import first_line
from kogtune.engine.loader.memory import rank_weight_bytes
from kogtune.engine.loader.target import Options, Target, resolve
from kogtune.engine.runtime.core import EngineCore
from kogtune.engine.runtime.request import Request, make_request
from kogtune.engine.runtime.scheduler import Token
from kogtune.engine.runtime.self_check import self_checked
from kogtune.engine.runtime.stream import Stream
from kogtune.engine.sampling.params import SamplingParams
from kogtune.engine.tuning.reporter import decode_speed
from kogtune.engine.tuning.selection import Choice, Tunings
from kogtune.probes.identity import conditions

log = logging.getLogger("kogtune")


class _Run(NamedTuple):
    tokens_per_s: float  # one request's from its first token, or several requests' together from their submission
    request_tokens_per_s: float  # the median request's, from its first token
    first_token_ms: float  # the median request's, from its submission
    sequences: Sequence[list[int]] = ()  # each prompt with its reply, if there are several


def bench(
    options: Options,
    store: Store,
    workload: Workload,
    runs: int,
    baseline: bool,
    placement: bool,
    trace: Path | None,
    batch: int = 1,
) -> dict[str, Any]:
    """Return the figures that `kogtune bench --json` prints, for `batch` requests at once.

    The prompt is random, so the speed is timed without drafts, and `drafts` has only the time of a step with them.
    """
    started = time.perf_counter()
    target = resolve(replace(options, max_context=options.max_context or workload.context))
    target.require_context(workload.context, f"{workload.prompt_tokens:,} tokens in and {workload.new_tokens:,} out")
    target = self_checked(target, store)  # before the engine does, so that the figures name the backend that ran
    spec = target.placement.spec
    resolved = time.perf_counter()
    tunings = Tunings(target, store)
    target, choice = tunings.target, tunings.choose(workload.context)
    lookup_ms = (time.perf_counter() - resolved) * 1e3
    figures = _time_engine(target, store, workload, batch, runs, started)

    # The engine has been freed, so there is memory for the bandwidth probe.
    ceiling = measure_gb_per_s(target.placement)
    dtype = target.backend.compute_dtype(choice.config, spec)
    rows, experts = min(batch, options.max_batch), figures["experts_per_step"]
    read = bytes_per_token(target.placement, dtype, workload, batch, experts)
    if options.rehearsal:  # a rehearsal's prefill leaves out the links, so its time means nothing
        figures |= dict.fromkeys(("first_token_ms", "cold_first_token_ms"))
    return describe_target(target, choice) | {
        **asdict(workload),
        "batch": batch,
        "max_batch": options.max_batch,
        **figures,
        "lookup_ms": lookup_ms,
        "bytes_per_token": read,
        "ceiling_gb_per_s": ceiling,
        "ceiling_fraction": ceiling and figures["tokens_per_s"] * read / (ceiling * 1e9),
        "trace": trace_decode(target, choice.config, workload, trace, rows, experts) if trace else None,
        "drafts": time_drafts(target, choice.config, store, workload) if target.placement.has_drafts else None,
        "baseline": _baseline(target, workload, runs) if baseline else None,
        "placement": compare_placements(target, choice.config, store, workload, runs, rows) if placement else None,
    }


def describe_target(target: Target, choice: Choice) -> dict[str, Any]:
    """Return the figures that say what was timed."""
    spec, device = target.placement.spec, target.placement.device
    return {
        "model": target.source.name,
        "random_weights": target.source.random_weights,
        "dtype": spec.dtype,
        "quantization": target.key(1).quantization,
        "experts": spec.dims.experts and spec.dims.experts.count,
        "device": device.name,
        "devices": target.placement.addresses,
        "lanes": target.placement.lanes_key,
        "projection": target.options.rehearsal is not None,
        "driver": device.driver,
        "backend": target.backend.name,
        "version": target.backend.version(),
        "config_source": choice.source,
        "speculate": str(target.options.speculate),
    }


def _time_engine(
    target: Target, store: Store, workload: Workload, batch: int, runs: int, started: float
) -> dict[str, Any]:
    placement = target.placement
    core = EngineCore(target, store, may_draft=False)
    ready_s = time.perf_counter() - started
    cold, *warm = (_time_requests(core, workload, batch, number) for number in range(runs + 1))
    speeds = [run.tokens_per_s for run in warm]
    peaks = map(torch.cuda.max_memory_reserved, set(placement.addresses))
    return {
        "config": asdict(core.backend.config),
        "tokens_per_s": median(speeds),
        "runs": speeds,
        "request_tokens_per_s": median(run.request_tokens_per_s for run in warm),
        "first_token_ms": median(run.first_token_ms for run in warm),
        "cold_first_token_ms": cold.first_token_ms,
        "ready_s": ready_s,
        "mapping_ms": core.backend.mapping_ms,
        "conditions": asdict(conditions(placement.device)),
        "weight_bytes": len(placement.devices) * rank_weight_bytes(placement),
        "cache_bytes": on_devices(placement.cache_bytes(placement.spec.dtype), placement),
        "peak_gpu_bytes": sum(peaks) if placement.device.is_gpu else None,
        "experts_per_step": _experts_read(core, warm[-1], workload),  # last, as it may raise the peak
    }


def _experts_read(core: EngineCore, run: _Run, workload: Workload) -> float | None:
    """Return how many of a sparse layer's experts a step of this run read, or None for a dense model."""
    placement = core.target.placement
    if (experts := placement.spec.dims.experts) is None:
        return None
    if not run.sequences or placement.max_batch == 1:
        return experts.top_k
    core.close()  # the count needs the backend and its KV pool to itself
    core.backend.is_abandoned = False  # closing abandoned its work
    return experts_per_step(core.backend, run.sequences, workload.new_tokens)


def _time_requests(core: EngineCore, workload: Workload, batch: int, number: int) -> _Run:
    """Submit `batch` requests at once, and time them."""
    target, greedy = core.target, SamplingParams(temperature=0.0)
    requests = [  # a cache key of its own makes every request prefill
        make_request(target, prompt, workload.new_tokens, greedy, True, cache_key=f"{number}.{index}")
        for index, prompt in enumerate(workload.prompts(target.placement.spec.dims, batch))
    ]
    return _time_stream(core, *requests) if batch == 1 else _time_together(core, requests)


def _time_stream(core: EngineCore, request: Request) -> _Run:
    """Time one request as its stream's reader sees it."""
    submitted = time.perf_counter()
    times = [time.perf_counter() for _ in Stream(core, request)]
    speed = decode_speed(times) if len(times) > 1 else 0.0
    return _Run(speed, speed, (times[0] - submitted) * 1e3)


def _time_together(core: EngineCore, requests: list[Request]) -> _Run:
    """Time several requests from their submission to the last token that the scheduler hands over."""
    arrivals: list[list[float]] = [[] for _ in requests]
    sequences = [list(request.prompt) for request in requests]

    def record(index: int, token: Token) -> None:
        arrivals[index].append(time.perf_counter())
        sequences[index].append(token.id)

    submitted = time.perf_counter()
    for run in core.scheduler.submit_all((request, partial(record, index)) for index, request in enumerate(requests)):
        run.result()
    return _Run(
        tokens_per_s=sum(map(len, arrivals)) / (max(times[-1] for times in arrivals) - submitted),
        request_tokens_per_s=median(map(decode_speed, arrivals)),
        first_token_ms=median(times[0] - submitted for times in arrivals) * 1e3,
        sequences=sequences,
    )


def _baseline(target: Target, workload: Workload, runs: int) -> dict[str, Any]:
    if target.placement.spec.dims.delay:
        return {"reason": "transformers has no Laneformer"}
    if quantization := target.key(1).quantization:
        return {"reason": f"transformers would run 16-bit weights, not {quantization}; time the 16-bit model instead"}
    from kogtune.bench.baseline import measure_baseline  # transformers takes seconds to import

    log.info("Timing transformers, which may compile for some minutes.")
    try:
        return asdict(measure_baseline(target, workload, runs))
    except Exception as error:  # a failure in transformers must not lose our own figures
        return {"reason": f"failed: {first_line(error)}"}
