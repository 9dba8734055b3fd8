"""Measure a CPU's memory bandwidth and thread synchronisation, using the thread pool that torch decodes with."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from kogtune.probes.identity import Device, free_bytes
from kogtune.probes.results import Bandwidth, Figure, SyncCost

_BUFFER_BYTES = 1 << 30  # well past any last-level cache
_REGIONS = 500


def thread_counts(cores: int) -> tuple[int, ...]:
    """Return the thread counts to measure: each power of two, half the cores, and all of them."""
    return tuple(sorted({cores, max(cores // 2, 1), *(1 << power for power in range(cores.bit_length()))}))


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def measure_bandwidth(device: Device, repeats: int) -> Bandwidth:
    buffer = torch.ones(min(_BUFFER_BYTES, free_bytes(device) // 4) // 4)
    rates = {
        threads: Figure.of(buffer.nbytes / seconds / 1e9 for seconds in _seconds(buffer.sum, threads, repeats))
        for threads in thread_counts(device.hardware.units)
    }
    return Bandwidth.of("threads", rates)


def measure_sync(device: Device, repeats: int) -> tuple[SyncCost, ...]:
    """Time a fork and join: an operation on one element per thread, including the call from Python."""

    def cost(threads: int) -> SyncCost:
        planes = torch.ones(1, threads, 1, 1)

        def fork_and_join() -> None:
            for _ in range(_REGIONS):
                torch.nn.functional.avg_pool2d(planes, 1)  # pooling forks however small its input is

        took = Figure.of(seconds / _REGIONS * 1e6 for seconds in _seconds(fork_and_join, threads, repeats))
        return SyncCost("fork-join", threads, threads, took.median, took.spread)

    return tuple(map(cost, thread_counts(device.hardware.units)))


def _seconds(work: Callable[[], object], threads: int, repeats: int) -> list[float]:
    times = []
    with using_threads(threads):
        for _ in range(repeats + 1):
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
    return times[1:]
