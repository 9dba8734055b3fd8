"""Measure load latency by pointer chasing, for each size of working set, idle and while memory streams."""

from statistics import median

import torch
import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.probes.gpu.harness import LINE_WORDS, Gpu, Kernel
from kogtune.probes.gpu.load import under_load
from kogtune.probes.results import Figure, Latency, LatencyPoint

_WORKING_SETS_KIB = (16, 128, 512, 2 << 10, 8 << 10, 16 << 10, 32 << 10, 64 << 10, 256 << 10, 1 << 20)
_QUICK_WORKING_SETS_KIB = (16, 2 << 10, 16 << 10, 1 << 20)
_INFINITY_CACHE_BYTES = 256 << 20  # decides only which working sets are read once before they are timed
_STEPS = tl.constexpr(2000)  # in each repeat


def kernel(gpu: Gpu) -> Kernel:
    signature = {"chain": "*i32", "clocks": "*i64", "warm_steps": "i32", "repeats": "i32", "machine": gpu.machine}
    return Kernel(_chase, signature, warps=1)


def measure(gpu: Gpu) -> Latency:
    most = gpu.affordable_bytes(1 << 32) // 2  # the background load needs memory too
    wanted = _QUICK_WORKING_SETS_KIB if gpu.quick else _WORKING_SETS_KIB
    chains = {kib: _chain(gpu, kib << 10) for kib in wanted if kib << 10 <= most}
    launch = gpu.launcher(kernel(gpu), 1)
    clocks = torch.empty(gpu.repeats + 1, 2, dtype=torch.int64, device=gpu.address)
    cache_bytes = _INFINITY_CACHE_BYTES if gpu.device.is_amd else 2 * (gpu.device.hardware.l2_bytes or 0)
    clocks_mhz: list[float] = []

    def latency_ns(chain: torch.Tensor) -> Figure:
        could_be_cached = chain.nbytes <= cache_bytes
        launch(chain, clocks, len(chain) // LINE_WORDS if could_be_cached else _STEPS.value, gpu.repeats)
        intervals = clocks.cpu().diff(dim=0).tolist()
        clocks_mhz.extend(cycles % 2**32 / ns * 1e3 for ns, cycles in intervals)
        return gpu.figure(ns / _STEPS.value for ns, _ in intervals)

    idle = list(map(latency_ns, chains.values()))
    loaded, stream_gb_per_s = under_load(gpu, lambda: list(map(latency_ns, chains.values())))
    return Latency(tuple(map(LatencyPoint, chains, idle, loaded)), stream_gb_per_s, median(clocks_mhz))


def _chain(gpu: Gpu, size_bytes: int) -> torch.Tensor:
    """Return a pointer chain that visits every cache line, in the order of a full-period congruential generator."""
    chain = gpu.zeros(size_bytes // 4)
    lines = len(chain) // LINE_WORDS
    chain[::LINE_WORDS] = (torch.arange(lines, device=gpu.address) * 1_664_525 + 1_013_904_223) % lines * LINE_WORDS
    return chain


@triton.jit
def _chase(
    chain: tl.tensor, clocks: tl.tensor, warm_steps: tl.tensor, repeats: tl.tensor, machine: tl.constexpr
) -> None:
    at = 0
    for repeat in range(repeats + 1):
        for _ in range(tl.where(repeat == 0, warm_steps, _STEPS)):
            at = tl.load(chain + at)
        tl.store(clocks + 2 * repeat, vendor.now_ns(machine), mask=at >= 0)  # using `at` keeps the loads alive
        tl.store(clocks + 2 * repeat + 1, vendor.cycles(machine))
