"""A GPU's read bandwidth, barrier costs and launch cost. The caller makes the device current."""

import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from statistics import median

import torch

from kogtune.kernels.dimensions import power_of_two_above
from kogtune.kernels.hopper.config import CHOICES
from kogtune.kernels.portable.vendor import Machine
from kogtune.probes import timed_kernels as kernels
from kogtune.probes.identity import Device, free_bytes
from kogtune.probes.results import Bandwidth, LaunchCost, Skipped, SyncCost

_BUFFER_BYTES = 4 << 30  # L2 keeps about 1% of it
_PASSES = 4  # back to back, so that a launch's ramp is a small part of the time
_PLAIN_READS = ((4, 8192, 8), (2, 16384, 16), (64, 4096, 8))  # programs for each SM, words a load, warps
_PAYLOAD_WORDS = (1024, 2048, 8192)
_ROUNDS = 2000
_TIMEOUT_MS = 2000
_LAUNCHES = 200


def measure_bandwidth(device: Device, repeats: int) -> Bandwidth:
    size = min(_BUFFER_BYTES, free_bytes(device) // 2) >> 20 << 20
    words = torch.randint(-(2**31), 2**31, (size // 4,), dtype=torch.int32, device=device.address)
    sms = device.hardware.units

    def rate(read: Callable[[], object]) -> float:
        return size * _PASSES / _median_us(lambda: [read() for _ in range(_PASSES)], repeats) / 1e3

    def plain_rate(programs_per_sm: int, block_words: int, warps: int) -> float:
        sink = words.new_empty(sms * programs_per_sm)
        launch = kernels.read_blocks[(len(sink),)]
        return rate(partial(launch, words, sink, len(words) // block_words, block_words, num_warps=warps))

    def ring_rate(in_flight_kib: int) -> float:
        shape = kernels.stream_shape(in_flight_kib)
        rows = size // 2 // shape.tile_width
        source = shape.describe(words.view(torch.bfloat16), rows, shape.tile_width)
        return rate(partial(kernels.compile_stream(shape)[sms, 1, 1], source, rows // shape.tile_rows, shape))

    rates = [plain_rate(*setting) for setting in _PLAIN_READS]
    curve = tuple((kib, ring_rate(kib)) for kib in CHOICES["in_flight_kib"] if device.is_hopper)
    return Bandwidth(max(rates + [rate for _, rate in curve]), "in_flight_kib", curve)


def measure_sync(device: Device, repeats: int) -> tuple[SyncCost, ...] | Skipped:
    """Of the exchange in the kernel that this GPU runs by default."""
    machine = None if device.is_hopper else Machine(device.hardware.architecture)
    if machine and not machine.is_supported:
        return Skipped("the barriers belong to the monokernels, which this GPU can't run")
    programs = power_of_two_above(device.hardware.units + 1) // 2

    def cost(protocol: str, words: int) -> SyncCost:
        build = kernels.ExchangeBuild(protocol, programs, words, machine)
        launch = kernels.compile_exchange(build)[programs, 1, 1]
        workspace = torch.empty(kernels.HEADER_WORDS.value + 2 * words, dtype=torch.int32, device=device.address)
        elapsed_us = _median_us(lambda: launch(workspace.zero_(), _ROUNDS, _TIMEOUT_MS, build), repeats)
        if workspace[0]:
            raise RuntimeError(f"a {protocol} exchange timed out")
        return SyncCost(protocol, programs, words, elapsed_us / _ROUNDS)

    return tuple(cost(protocol, words) for words in _PAYLOAD_WORDS for protocol in CHOICES["protocol"])


def measure_launch(device: Device, repeats: int) -> LaunchCost:
    launch = kernels.nothing[(device.hardware.units,)]
    round_trips = []
    for _ in range(_LAUNCHES):
        start = time.perf_counter()
        launch()
        torch.cuda.synchronize()
        round_trips.append(time.perf_counter() - start)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_LAUNCHES):
            launch()
    return LaunchCost(median(round_trips) * 1e6, _median_us(graph.replay, repeats) / _LAUNCHES)


def _median_us(work: Callable[[], object], repeats: int) -> float:
    work()  # compiles, and keeps the GPU busy while the first timed launch is queued
    marks = [torch.Event("cuda", enable_timing=True) for _ in range(repeats + 1)]
    marks[0].record()
    for mark in marks[1:]:
        work()
        mark.record()
    torch.cuda.synchronize()
    return median(start.elapsed_time(end) for start, end in pairwise(marks)) * 1e3
