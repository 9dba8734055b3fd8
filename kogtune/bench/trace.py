"""Reports where a token's time goes inside the kernel, as a breakdown by phase and as a file for Perfetto."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from kogtune.bench.workload import Workload
from kogtune.engine.backends.monokernel import MonokernelBackend
from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.loader.target import Target
from kogtune.engine.parallel.placement import Placement
from kogtune.kernels.common.parameters import WEIGHT_BYTES
from kogtune.kernels.common.stopwatch import BEGAN, MEMORY, PEERS
from kogtune.kernels.common.tracing import phases
from kogtune.kernels.dimensions import Dimensions
from kogtune.outputs import write_output

_MOST_STEPS = 10


@dataclass(frozen=True)
class Trace:
    """The times of a traced launch. Each tensor is `[ranks, CTAs, steps, phases]`, in nanoseconds."""

    names: tuple[str, ...]
    layers: tuple[int | None, ...]  # of each phase; None for those outside the layers
    began: Tensor
    lasted: Tensor
    parts: dict[str, Tensor]  # these add up to `lasted`

    @classmethod
    def of(cls, entries: Tensor, dims: Dimensions, sees_memory: bool) -> Self:
        """Build a trace from the kernel's entries. `sees_memory` says whether the kernel timed its waits for tiles.

        A phase ends when the next begins, so the last step serves only to end the one before it. The first step starts
        cold, and is dropped too unless no other would be left. Every layer has entries for every kind of module,
        and those that it didn't run are zero.
        """
        ran = entries[..., BEGAN.value].flatten(0, 2).any(0).nonzero().flatten().tolist()
        names, in_layer = phases(dims), [phase.name for phase in dims.layer.phases]
        layers = tuple(names[:at].count(names[at]) if names[at] in in_layer else None for at in ran)
        began, memory, peers = (entries[..., ran, field.value] for field in (BEGAN, MEMORY, PEERS))
        lasted = began.flatten(2).diff(append=began[:, :, -1, -1:]).view_as(began)
        parts = {"weights": memory} if sees_memory else {}
        parts |= {"peers": peers, "computing": lasted - memory - peers}
        kept = slice(1 if began.shape[2] > 2 else 0, -1)
        parts = {name: times[:, :, kept] for name, times in parts.items()}
        return cls(tuple(names[at] for at in ran), layers, began[:, :, kept], lasted[:, :, kept], parts)

    def breakdown(self) -> dict[str, dict[str, float]]:
        """Return microseconds per step for each kind of phase and for "all", averaged over CTAs and steps."""
        means = {f"{part}_us": times.double().mean((0, 1, 2)) / 1e3 for part, times in self.parts.items()}
        masks = {kind: torch.tensor([name == kind for name in self.names]) for kind in dict.fromkeys(self.names)}
        masks["all"] = torch.ones(len(self.names), dtype=torch.bool)
        return {kind: {part: float(us[mask].sum()) for part, us in means.items()} for kind, mask in masks.items()}

    def events(self) -> Iterator[dict[str, Any]]:
        """Yield the last step in Chrome's trace format, with a track for each CTA. Each rank has its own clock."""
        ranks, ctas = self.began.shape[:2]
        for rank in range(ranks):
            yield {"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": f"rank {rank}"}}
        for rank, cta in product(range(ranks), range(ctas)):
            # Thread ids differ from all process ids.
            track = {"pid": rank + 1, "tid": ranks + 1 + rank * ctas + cta}
            yield {"ph": "M", "name": "thread_name", **track, "args": {"name": f"CTA {cta:03}"}}
            began = (self.began[rank, cta, -1] - self.began[rank, :, -1].min()).tolist()
            lasted = self.lasted[rank, cta, -1].tolist()
            parts = {f"{part}_ns": times[rank, cta, -1].tolist() for part, times in self.parts.items()}
            for at, (name, layer) in enumerate(zip(self.names, self.layers, strict=True)):
                details = {} if layer is None else {"layer": layer}
                details |= {part: times[at] for part, times in parts.items()}
                yield {
                    "ph": "X",
                    "name": name,
                    **track,
                    "ts": began[at] / 1e3,
                    "dur": lasted[at] / 1e3,
                    "args": details,
                }


def trace_decode(
    target: Target, config: Any, workload: Workload, path: Path, sequences: int = 1, experts: float | None = None
) -> dict[str, Any]:
    """Trace a few steps from the middle of `sequences` replies, write one to `path`, and return the breakdown.

    `experts` is as for `weight_bytes`. If anything fails, the result has a "reason".
    """
    if not issubclass(target.backend, MonokernelBackend):
        return {"reason": f"the {target.backend.name} backend has no kernel to trace"}
    # A failure here must not lose the benchmark's results, which took time to get.
    try:
        trace = _record(target, config, workload, sequences)
    except Exception as error:
        return {"reason": f"failed: {first_line(error)}"}
    result = {
        "steps": trace.began.shape[2],
        "phases": trace.breakdown(),
        "weight_bytes": weight_bytes(target.placement, experts),
    }
    try:
        write_output(path, json.dumps({"displayTimeUnit": "ns", "traceEvents": list(trace.events())}).encode())
    except KogtuneError as error:
        return result | {"reason": str(error)}
    return result | {"path": str(path)}


def weight_bytes(placement: Placement, experts: float | None = None) -> dict[str, int]:
    """Return the bytes of weights and scales that a rank reads in a step, for each phase that has any and for "all".

    `experts` is how many of a sparse layer's a step reads. It defaults to one token's.
    """
    lane, lanes = placement.sharding.lane, placement.sharding.local_lanes
    phase_of = {phase.matrix.name: phase.name for phase in lane.layer.phases if phase.matrix} | {"head": "head"}
    phase_of |= {"mtp_input": "mtp input"} if lane.mtp else {}
    read = dict.fromkeys(phase_of.values(), 0)
    for matrix in lane.streamed_matrices:
        count = (experts or lane.experts.top_k) if lane.experts and matrix.routed else 1
        read[phase_of[matrix.name]] += round(lanes * len(matrix.layers) * count * matrix.bytes(WEIGHT_BYTES))
    return read | {"all": sum(read.values())}


def _record(target: Target, config: Any, workload: Workload, sequences: int) -> Trace:
    backend, dims = target.load()[0], target.placement.spec.dims
    assert isinstance(backend, MonokernelBackend)
    backend.configure(config)
    steps = min(workload.new_tokens, _MOST_STEPS)
    halfway = replace(workload, prompt_tokens=workload.prompt_tokens + (workload.new_tokens - steps) // 2)
    has_ring = backend.build(config, target.placement).plan.has_ring
    return Trace.of(backend.trace(halfway.prompts(dims, sequences), steps), dims, sees_memory=has_ring)
