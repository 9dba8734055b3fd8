"""Decides what a trial runs, and how long it may take."""

from dataclasses import replace

from kogtune.bench.workload import Workload
from kogtune.engine.backends.monokernel import MonokernelBackend, gpu_builder
from kogtune.engine.errors import KogtuneError
from kogtune.engine.kvcache.cache import bytes_per_position
from kogtune.engine.loader.target import Options, Target, resolve
from kogtune.probes.identity import Device
from kogtune.probes.results import Bandwidth, Measurements
from kogtune.tuner.sites import Work

_GPU_WORKLOAD, _CPU_WORKLOAD = Workload(32, 128), Workload(32, 16)
_BATCHED_WORKLOAD = Workload(896, 128)  # a batch has one config for all contexts, so attention must weigh in its trials
_MIN_CONTEXT = 4
_INTERPRETER_GB_PER_S = 0.005
_UNPACKING_BYTES = 16  # for each weight: its value and its scale in fp32, written and then read


def resolve_for_trials(options: Options, context: int | None, check_memory: bool = True) -> Target:
    usual = _GPU_WORKLOAD if options.max_batch == 1 else _BATCHED_WORKLOAD
    is_local = not isinstance(options.device, Device)  # another host checks its own memory as it loads
    return resolve(
        replace(options, max_context=options.max_context or context or usual.context), check_memory and is_local
    )


def workload_for(target: Target, context: int | None) -> Workload:
    """Return the request that trials time, which ends at `context`, or at the default context if that is None."""
    on_gpu = _GPU_WORKLOAD if target.tuned_batch == 1 else _BATCHED_WORKLOAD
    usual = on_gpu if target.placement.device.is_gpu else _CPU_WORKLOAD
    context = context or min(usual.context, target.placement.max_context)
    if context < _MIN_CONTEXT:
        raise KogtuneError(f"a context of {context} is too short to time; use at least {_MIN_CONTEXT}")
    target.require_context(context, f"--context {context}")
    new_tokens = min(usual.new_tokens, context - 1)
    return Workload(context - new_tokens, new_tokens)


def work_for(options: Options, target: Target, workload: Workload, probes: Measurements) -> Work:
    return Work(replace(options, max_context=workload.context), workload, _trial_timeout_s(target, workload, probes))


def _trial_timeout_s(target: Target, workload: Workload, probes: Measurements) -> float:
    """Return a minute plus ten times what a trial's three requests should take at the probed bandwidth.

    Every expert counts in every step. That leaves time for a batch, and for the reference that such a trial may run.
    """
    prefill_speedup = 64 if target.placement.device.is_gpu else 1
    passes = 3 * (workload.new_tokens + workload.prompt_tokens / prefill_speedup)
    gb_per_s = probes.bandwidth.read_gb_per_s if isinstance(probes.bandwidth, Bandwidth) else 1.0
    if issubclass(target.backend, MonokernelBackend) and not target.placement.device.is_gpu:
        gb_per_s = _INTERPRETER_GB_PER_S
    spec = target.placement.spec
    step_bytes = spec.weight_bytes + target.tuned_batch * workload.context * bytes_per_position(spec, 4)
    if spec.dims.packed and not gpu_builder(target.backend, target.placement):
        step_bytes += _UNPACKING_BYTES * spec.parameters  # only a compiled monokernel unpacks in registers
    return 60 + 10 * passes * step_bytes / (gb_per_s * 1e9)
