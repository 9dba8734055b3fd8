"""Compares decode speed when CTAs poll one shared copy of the buffers, their own chiplet's copy, or another's."""

from dataclasses import replace
from statistics import median
from typing import Any

from kogtune.bench.workload import Workload
from kogtune.db.store import Store
from kogtune.engine.backends.monokernel import MonokernelBackend
from kogtune.engine.loader.target import Target
from kogtune.kernels.common.parameters import unplaced
from kogtune.probes.results import Locality
from kogtune.probing import stored_or_probed


def compare_placements(
    target: Target, config: Any, store: Store, workload: Workload, runs: int, sequences: int = 1
) -> dict[str, Any]:
    """Return the median tokens/s for "none", "near" and "far", or a "reason" why they can't be compared.

    The speed is that of `sequences` sequences together, without prefill. The three are timed in turn, so that drift
    cancels.
    """
    if not issubclass(target.backend, MonokernelBackend):
        return {"reason": f"the {target.backend.name} backend has no buffers to place"}
    locality = stored_or_probed(target.placement.device, store).locality
    if not isinstance(locality, Locality) or not locality.groups:
        return {"reason": "the probes saw no chiplets"}
    backend = target.load()[0]
    assert isinstance(backend, MonokernelBackend)
    placed = replace(config, copies=len(locality.groups))
    backend.configure(placed)
    if backend.config != placed:
        return {"reason": "the buffers couldn't be mapped to chiplets"}

    configs = {"none": unplaced(config), "near": placed, "far": placed}
    prompts = workload.prompts(target.placement.spec.dims, sequences)

    def tokens_per_s(name: str) -> float:
        backend.configure(configs[name], far=name == "far")
        return workload.decode_batch(backend, prompts)[1]

    _cold, *warm = ({name: tokens_per_s(name) for name in configs} for _ in range(runs + 1))
    return {name: median(speeds[name] for speeds in warm) for name in configs}
