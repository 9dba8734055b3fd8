"""Measures the resolution of the GPU timer that traces and rehearsals read (`%globaltimer` on NVIDIA)."""

import torch
import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.probes.gpu.harness import Gpu, Kernel

_READINGS = tl.constexpr(20_000)  # a few hundred microseconds of them


def kernel(gpu: Gpu) -> Kernel:
    return Kernel(_smallest_step, {"result": "*i64", "machine": gpu.machine}, warps=1)


def step_ns(gpu: Gpu) -> int:
    """Return the smallest change between two readings of the timer, or 2**31 - 1 if it never changed."""
    result = torch.zeros(1, dtype=torch.int64, device=gpu.address)
    with torch.cuda.device(gpu.address):
        gpu.launcher(kernel(gpu), 1)(result)
    return int(result.item())


@triton.jit
def _smallest_step(result: tl.tensor, machine: tl.constexpr) -> None:
    last, smallest = vendor.now_ns(machine), tl.cast(2**31 - 1, tl.int64)
    for _ in range(_READINGS):
        now = vendor.now_ns(machine)
        smallest = tl.where(now > last, tl.minimum(smallest, now - last), smallest)
        last = now
    tl.store(result, smallest)
