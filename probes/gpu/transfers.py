"""Measure the bandwidth from one end of a link to the other. An end is a GPU, or None for pinned host memory."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
import triton
import triton.language as tl

from kogtune.probes.gpu.harness import Gpu, Kernel, Work, intervals_us, record_event
from kogtune.probes.results import Figure

End = Gpu | None

_PEER_BYTES, _HOST_BYTES = 256 << 20, 32 << 20
_CTAS_PER_SM, _BLOCK_WORDS, _WARPS = 2, 4096, 8  # leaves room for the opposite direction's kernel


def kernel() -> Kernel:
    signature = {"source": "*i32", "target": "*i32", "blocks": "i32", "block_words": _BLOCK_WORDS}
    return Kernel(_copy, signature, _WARPS)


class Flow:
    """A repeatable copy from `source` to `target` on its own streams. `driver` is the GPU that does the work."""

    def __init__(self, source: End, target: End, driver: Gpu, by_kernel: bool) -> None:
        gpus = [end for end in (source, target) if end]
        self.size = min(gpu.affordable_bytes(2 * (_PEER_BYTES if len(gpus) == 2 else _HOST_BYTES)) for gpu in gpus) // 2
        self.driver = driver
        self._sent, self._received = _buffer(source, self.size).copy_(self._pattern()), _buffer(target, self.size)
        # torch orders a copy after the current stream of both ends. The driver's is entered last, to be current.
        self._streams = [torch.Stream(gpu.address) for gpu in sorted(gpus, key=lambda gpu: gpu is driver)]
        self._copy: Work = partial(self._received.copy_, self._sent, non_blocking=True)
        if by_kernel:
            launch = driver.launcher(kernel(), _CTAS_PER_SM * driver.units)
            self._copy = partial(launch, self._sent, self._received, len(self._sent) // _BLOCK_WORDS)
        for gpu in gpus:
            torch.cuda.synchronize(gpu.address)

    def send(self) -> torch.Event:
        with ExitStack() as current:
            for stream in self._streams:
                current.enter_context(stream)
            return record_event(self._copy)

    def check(self) -> None:
        if not torch.equal(self._received.to(self.driver.address), self._pattern()):
            raise RuntimeError("the data arrived damaged")

    def _pattern(self) -> torch.Tensor:
        """Return the data to send: no word is 0, no two are equal, and every bit varies."""
        return torch.arange(1, self.size // 4 + 1, dtype=torch.int32, device=self.driver.address).mul_(0x5BD1E995)


def rates(flows: Sequence[Flow]) -> list[Figure]:
    """Return each flow's GB/s while they all run. The first copy isn't timed, as it hides the launch of the rest."""
    rounds = [[flow.send() for flow in flows] for _ in range(flows[0].driver.repeats + 1)]
    times_us = [intervals_us(list(events)) for events in zip(*rounds, strict=True)]
    figures = [
        flow.driver.figure(flow.size / us / 1e3 for us in times) for flow, times in zip(flows, times_us, strict=True)
    ]
    for flow in flows:
        flow.check()
    return figures


def _buffer(end: End, size_bytes: int) -> torch.Tensor:
    return end.zeros(size_bytes // 4) if end else torch.zeros(size_bytes // 4, dtype=torch.int32, pin_memory=True)


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, blocks: tl.tensor, block_words: tl.constexpr) -> None:
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        offsets = block * block_words + tl.arange(0, block_words)
        tl.store(target + offsets, tl.load(source + offsets))
