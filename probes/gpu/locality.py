"""Time atomics from every SM to a range of addresses. Loads wouldn't work: a far load is then cached nearby."""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.hardware import PAGE_WORDS
from kogtune.probes.chiplets import Chiplets, Timings, describe_locality, find_chiplets
from kogtune.probes.gpu.harness import Gpu, Kernel
from kogtune.probes.results import Locality, Skipped

_SCAN_ADDRESSES, _SCAN_STRIDE_WORDS = 1024, 128
_SCAN_ALIGNMENT_WORDS = 1 << 19  # within a 2 MiB page, virtual and physical addresses have the same low bits
_PASSES = 4
_WARM_ATOMICS, _TIMED_ATOMICS = tl.constexpr(2), tl.constexpr(16)


def kernel(gpu: Gpu) -> Kernel:
    pointers = dict.fromkeys(("memory", "cycles", "sites"), "*i32")
    numbers = dict.fromkeys(("passes", "addresses", "stride", "zero"), "i32")
    return Kernel(_time_atomics, pointers | numbers | {"machine": gpu.machine}, warps=1)


def measure(gpu: Gpu) -> Locality:
    return replace(describe_locality(scan(gpu)), conditions=gpu.conditions())


def scan(gpu: Gpu) -> Timings:
    memory = aligned_zeros(gpu, _SCAN_ADDRESSES * _SCAN_STRIDE_WORDS, _SCAN_ALIGNMENT_WORDS)
    return _time_addresses(gpu, memory, _SCAN_STRIDE_WORDS)


def map_pages(gpu: Gpu, pages: torch.Tensor) -> Chiplets | Skipped:
    """Find each page's home chiplet. `pages` must be aligned zeros. Homes are physical, so differ by allocation."""
    return find_chiplets(_time_addresses(gpu, pages, PAGE_WORDS))


def aligned_zeros(gpu: Gpu, words: int, alignment_words: int = PAGE_WORDS) -> torch.Tensor:
    return aligned(gpu.zeros(words + alignment_words), alignment_words)


def aligned(memory: torch.Tensor, alignment_words: int = PAGE_WORDS) -> torch.Tensor:
    """Return an aligned view of `memory` that is `alignment_words` shorter."""
    return memory[-memory.data_ptr() // 4 % alignment_words :][: len(memory) - alignment_words]


def _time_addresses(gpu: Gpu, memory: torch.Tensor, stride_words: int) -> Timings:
    shape = _PASSES, gpu.units, len(memory) // stride_words
    cycles, sites = memory.new_empty(shape), gpu.zeros(gpu.units)
    with torch.cuda.device(gpu.address):
        gpu.launcher(kernel(gpu), gpu.units)(memory, cycles, sites, _PASSES, shape[2], stride_words, 0)
    return Timings(cycles.cpu().numpy() / _TIMED_ATOMICS.value, sites.cpu().numpy().astype(int), 4 * stride_words)


@triton.jit
def _time_atomics(
    memory: tl.tensor,
    cycles: tl.tensor,
    sites: tl.tensor,
    passes: tl.tensor,
    addresses: tl.tensor,
    stride: tl.tensor,
    zero: tl.tensor,  # a runtime value, as Triton would turn an atomic add of a constant 0 into a load
    machine: tl.constexpr,
) -> None:
    cta, ctas = tl.program_id(0), tl.num_programs(0)
    tl.store(sites + cta, vendor.site(machine))
    # A scalar atomic would broadcast its result through shared memory, so use a tensor masked to one thread.
    thread = tl.arange(0, machine.warp_size)
    for visit in range(passes * addresses):
        address = (visit + cta * addresses // ctas) % addresses  # staggered, so that CTAs don't contend
        pointer, found = memory + address * stride + thread, thread * 0 + zero
        for _ in tl.static_range(_WARM_ATOMICS):
            found = tl.atomic_add(pointer, found, thread == 0, sem="relaxed")
        start = vendor.cycles(machine)
        for _ in tl.static_range(_TIMED_ATOMICS):
            found = tl.atomic_add(pointer, found, thread == 0, sem="relaxed")
        elapsed = vendor.cycles(machine) - start
        result = cycles + (visit // addresses * ctas + cta) * addresses + address
        tl.store(result + thread, elapsed + found, thread == 0)
