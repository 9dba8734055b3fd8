"""Time a small NCCL or RCCL all-reduce, the baseline for the monokernels' in-kernel collectives."""

from collections.abc import Sequence

import torch
from torch.cuda import nccl

from kogtune.probes.gpu.harness import probing
from kogtune.probes.identity import Device
from kogtune.probes.results import AllReduce

_WORDS = 2048
_CALLS = 20  # few enough to queue while the GPU sleeps; see `Gpu.time_us`


def measure_all_reduce(devices: Sequence[Device], quick: bool) -> AllReduce:
    parts = [torch.full((_WORDS,), rank + 1.0, device=device.address) for rank, device in enumerate(devices)]
    sums = [torch.zeros_like(part) for part in parts]

    def reduce() -> None:
        for _ in range(_CALLS):
            nccl.all_reduce(parts, sums)  # type: ignore[no-untyped-call]

    with torch.cuda.device(devices[0].address), probing(devices[0], quick) as gpu:
        # Every other GPU waits for the first, so delaying the first delays them all.
        latency_us = gpu.figure(us / _CALLS for us in gpu.time_us(reduce, gated=True))
    if not all(total.eq(len(parts) * (len(parts) + 1) / 2).all() for total in sums):
        raise RuntimeError("the sums are wrong")
    return AllReduce(_WORDS, latency_us)
