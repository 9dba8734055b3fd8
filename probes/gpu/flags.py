"""Time a flag's round trip over a link, inside a kernel. Each end writes the other's memory and polls its own."""

import time

import torch
import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.probes.gpu.harness import LINE_WORDS, TIMEOUT_MS, Gpu, Kernel
from kogtune.probes.results import Figure

_TRIPS = tl.constexpr(500)  # in each repeat
_TIMEOUT_NS = tl.constexpr(TIMEOUT_MS * 10**6)
_TRIES_PER_CHECK = tl.constexpr(1024)  # polls between checks of the deadline


def kernel(gpu: Gpu) -> Kernel:
    signature = {"mine": "*i32", "theirs": "*i32", "times_ns": "*i64", "repeats": "i32", "initiates": "i32"}
    return Kernel(_ping_pong, signature | {"machine": gpu.machine}, warps=1)


def between_gpus(initiator: Gpu, responder: Gpu) -> Figure:
    ours, theirs = initiator.zeros(LINE_WORDS), responder.zeros(LINE_WORDS)
    ends = _Endpoint(initiator), _Endpoint(responder)  # load and allocate everything before either kernel spins
    ends[0].start(ours, theirs, initiates=True)
    ends[1].start(theirs, ours, initiates=False)
    try:
        return ends[0].round_trip_us()
    finally:
        ends[1].wait()


def with_host(gpu: Gpu) -> Figure:
    """Time the round trip to the host as an engine sees it: flags in pinned memory, polled by a Python loop."""
    pinned, end = torch.zeros(2 * LINE_WORDS, dtype=torch.int32, pin_memory=True), _Endpoint(gpu)
    flags, last = pinned.numpy().data, (gpu.repeats + 1) * _TRIPS.value
    end.start(pinned[LINE_WORDS:], pinned, initiates=True)
    answered, deadline = 0, time.monotonic() + TIMEOUT_MS / 1e3
    while answered < last and time.monotonic() < deadline:
        if flags[0] > answered:
            flags[LINE_WORDS] = answered = flags[0]
    return end.round_trip_us()


class _Endpoint:
    """One GPU's end of the ping-pong, on its own stream."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._stream = gpu, torch.Stream(gpu.address)
        self._launch = gpu.launcher(kernel(gpu), 1)
        self._times_ns = torch.zeros(gpu.repeats + 1, dtype=torch.int64, device=gpu.address)
        torch.cuda.synchronize(gpu.address)

    def start(self, mine: torch.Tensor, theirs: torch.Tensor, initiates: bool) -> None:
        with self._stream:
            self._launch(mine, theirs, self._times_ns, self._gpu.repeats, int(initiates))

    def wait(self) -> None:
        self._stream.synchronize()

    def round_trip_us(self) -> Figure:
        self.wait()
        if not (times_ns := self._times_ns.cpu()).all():
            raise RuntimeError(f"a flag got no answer in {TIMEOUT_MS} ms")
        return self._gpu.figure(ns / _TRIPS.value / 1e3 for ns in times_ns.diff().tolist())


@triton.jit
def _ping_pong(
    mine: tl.tensor,
    theirs: tl.tensor,
    times_ns: tl.tensor,  # the clock after every `_TRIPS` trips
    repeats: tl.tensor,
    initiates: tl.tensor,
    machine: tl.constexpr,
) -> None:
    """Bounce the flag with one warp. The first `_TRIPS` trips aren't timed, as they wait for the other end to start."""
    deadline, trip, in_time = vendor.now_ns(machine) + _TIMEOUT_NS, 0, True
    while in_time & (trip < (repeats + 1) * _TRIPS):
        trip += 1
        if initiates != 0:
            vendor.write_outside(machine, theirs, trip)
        tries = 0
        while in_time & (vendor.read_outside(machine, mine, in_time) < trip):
            tries += 1
            if tries % _TRIES_PER_CHECK == 0:
                in_time = vendor.now_ns(machine) < deadline
        if initiates == 0:
            vendor.write_outside(machine, theirs, trip)
        if in_time & (trip % _TRIPS == 0):
            tl.store(times_ns + trip // _TRIPS - 1, vendor.now_ns(machine))
