"""Stream memory in the background as a model's weights do, so that other probes can be timed under load."""

from collections.abc import Callable
from typing import TypeVar

import torch
import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.probes.gpu.bandwidth import read_blocks
from kogtune.probes.gpu.harness import Gpu, Kernel, intervals_us, record_event

_BUFFER_BYTES = 2 << 30
_CTAS_PER_SM, _BLOCK_WORDS, _WARPS = 2, 4096, 4  # 32 KiB in flight on each SM, as in the monokernels
_LONGEST_NS = tl.constexpr(10 * 10**9)

Result = TypeVar("Result")


def kernel(gpu: Gpu) -> Kernel:
    pointers = dict.fromkeys(("words", "sink", "passes", "stop"), "*i32")
    signature = pointers | {"blocks": "i32", "block_words": _BLOCK_WORDS, "machine": gpu.machine}
    return Kernel(_read_until_stopped, signature, _WARPS)


def under_load(gpu: Gpu, measure: Callable[[], Result]) -> tuple[Result, float]:
    """Run `measure` while a kernel streams memory. Return its result and the stream's GB/s.

    `measure` must already have run once, because loading its kernels would wait for the streaming kernel to end.
    """
    ctas = _CTAS_PER_SM * gpu.units
    words = gpu.zeros(gpu.affordable_bytes(_BUFFER_BYTES) // 4)
    sink, passes, stop = gpu.zeros(ctas), gpu.zeros(ctas), gpu.zeros(1)
    launch = gpu.launcher(kernel(gpu), ctas)
    stop.fill_(0)  # loads torch's fill kernel now, as it is needed to stop the stream
    torch.cuda.synchronize()
    with gpu.side_stream:
        events = [record_event(), record_event(lambda: launch(words, sink, passes, stop, len(words) // _BLOCK_WORDS))]
    try:
        result = measure()
        if events[-1].query():
            raise RuntimeError("the stream of weights ended before the probe that ran beside it")
    finally:
        stop.fill_(1)
        [elapsed_us] = intervals_us(events)
    return result, sum(passes.tolist()) / ctas * words.nbytes / elapsed_us / 1e3


@triton.jit
def _read_until_stopped(
    words: tl.tensor,
    sink: tl.tensor,
    passes: tl.tensor,
    stop: tl.tensor,
    blocks: tl.tensor,
    block_words: tl.constexpr,
    machine: tl.constexpr,
) -> None:
    deadline, done, running = vendor.now_ns(machine) + _LONGEST_NS, 0, True
    while running:
        read_blocks(words, sink, blocks, block_words)
        done += 1
        # One thread does a scalar atomic and shares its result, so the CTA's threads leave together.
        is_late = (vendor.now_ns(machine) > deadline).to(tl.int32)
        running = tl.atomic_max(stop, is_late, sem="relaxed") == 0
    tl.store(passes + tl.program_id(0), done)
