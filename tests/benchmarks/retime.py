"""Times this GPU's shipped tunings again on the current kernel, and exports them under its version.

    python -m tests.benchmarks.retime CARD.parquet

It doesn't search. Each config must keep the accuracy rule, and is timed against the default as the tuner's finalists
are. A tuning that came from a few layers is timed on as many. The card's shipped probe is exported unchanged.
"""

import sys
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from kogtune.db.bundle import SHIPPED, Bundle, pack, read
from kogtune.db.records import utc_now
from kogtune.engine.backends.compiler_pool import CompilerPool
from kogtune.engine.backends.monokernel import gpu_builder
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.parallel.devices import find_device
from kogtune.kernels.formats import ROUNDED_FORMATS
from kogtune.tuner.confirm import time_interleaved
from kogtune.tuner.trial import TrialRunner
from kogtune.tuner.workloads import workload_for
from tests.benchmarks.decode import free_memory


def target_of(tuning):
    """Return the model that the tuning was timed on, which may have only a few layers."""
    key = tuning.key
    options = Options(tuning.model_name, backend=key.backend, max_context=tuning.context, max_batch=key.max_batch)
    quantize = key.quantization and key.quantization.partition("-")[0]  # every shipped tuning is of a shape
    quantize = quantize if quantize in ROUNDED_FORMATS else None  # a shape has any other format already
    return resolve(replace(options, quantize=quantize, layers=tuning.layers), check_memory=False)


def configs_of(tuning):
    """Return the tuning's config and the default one."""
    target = target_of(tuning)
    return [tuning.config, asdict(target.backend.default_config(target.placement))]


def compile_in_parallel(tunings):
    builders = [gpu_builder(target.backend, target.placement) for target in map(target_of, tunings)]
    builds = [build(config) for build, tuning in zip(builders, tunings, strict=True) for config in configs_of(tuning)]
    with closing(CompilerPool(len(builds))) as pool:
        if problems := list(filter(None, pool.compile(builds))):
            sys.exit(f"A config doesn't compile: {problems[0]}")


def retimed(tuning):
    target, configs = target_of(tuning), configs_of(tuning)
    runner = TrialRunner(target.options, workload_for(target, tuning.context))

    def run(config):
        if (trial := runner(config, runs=1)).outcome != "ok":
            sys.exit(f"{tuning.model_name} is {trial.outcome}: {trial.detail}")
        return trial.tokens_per_s

    timed = time_interleaved(configs, run)  # one entry, if the tuning kept the default
    return replace(
        tuning,
        key=target_of(replace(tuning, layers=None)).key(tuning.context),
        tokens_per_s=timed[0].tokens_per_s,
        default_tokens_per_s=timed[-1].tokens_per_s,
        driver=target.placement.device.driver,
        devices=(target.placement.device.uuid,),
        measured_at=utc_now(),
    )


if __name__ == "__main__":
    [output], device, shipped = sys.argv[1:], find_device(None), read(SHIPPED)
    before, after = [it for it in shipped.tunings if it.key.hardware == device.hardware.key], []
    if not before:
        sys.exit(f"No tuning is shipped for {device.name}.")
    compile_in_parallel(before)
    for old in before:
        after.append(new := retimed(old))
        free_memory()
        speeds = f"{old.tokens_per_s:,.1f} before, {new.tokens_per_s:,.1f} now, {new.default_tokens_per_s:,.1f} default"
        print(f"{old.model_name} at {old.context:,}: {speeds}", flush=True)
    probes = [it for it in shipped.probes if it.hardware == device.hardware.key]
    Path(output).write_bytes(pack(Bundle(probes, after)))
