"""A flag's round trip, from inside a kernel. Each end writes to the other's memory and polls its own."""

import time

import torch
import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.probes.gpu.harness import LINE_WORDS, TIMEOUT_MS, Gpu, Kernel
from kogtune.probes.results import Figure

_TRIPS = tl.constexpr(500)  # in each repeat
_TIMEOUT_NS = tl.constexpr(TIMEOUT_MS * 10**6)
_TRIES_PER_CHECK = tl.constexpr(1024)  # of the clock


def kernel(gpu: Gpu) -> Kernel:
    signature = {"mine": "*i32", "theirs": "*i32", "marks": "*i64", "repeats": "i32", "serves": "i32"}
    return Kernel(_rally, signature | {"machine": gpu.machine}, warps=1)


def between_gpus(server: Gpu, returner: Gpu) -> Figure:
    ours, theirs = server.zeros(LINE_WORDS), returner.zeros(LINE_WORDS)
    players = _Player(server), _Player(returner)  # all is loaded and allocated before either spins
    players[0].start(ours, theirs, serves=True)
    players[1].start(theirs, ours, serves=False)
    try:
        return players[0].round_trip_us()
    finally:
        players[1].wait()


def with_host(gpu: Gpu) -> Figure:
    """Both flags are in pinned memory, as the engine's are. The host's end is a Python loop, as the engine's is."""
    pinned, player = torch.zeros(2 * LINE_WORDS, dtype=torch.int32, pin_memory=True), _Player(gpu)
    flags, last = pinned.numpy().data, (gpu.repeats + 1) * _TRIPS.value
    player.start(pinned[LINE_WORDS:], pinned, serves=True)
    answered, deadline = 0, time.monotonic() + TIMEOUT_MS / 1e3
    while answered < last and time.monotonic() < deadline:
        if flags[0] > answered:
            flags[LINE_WORDS] = answered = flags[0]
    return player.round_trip_us()


class _Player:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._stream = gpu, torch.Stream(gpu.address)
        self._launch = gpu.launcher(kernel(gpu), 1)
        self._marks = torch.zeros(gpu.repeats + 1, dtype=torch.int64, device=gpu.address)
        torch.cuda.synchronize(gpu.address)

    def start(self, mine: torch.Tensor, theirs: torch.Tensor, serves: bool) -> None:
        with self._stream:
            self._launch(mine, theirs, self._marks, self._gpu.repeats, int(serves))

    def wait(self) -> None:
        self._stream.synchronize()

    def round_trip_us(self) -> Figure:
        self.wait()
        if not (marks := self._marks.cpu()).all():
            raise RuntimeError(f"a flag got no answer in {TIMEOUT_MS} ms")
        return self._gpu.figure(ns / _TRIPS.value / 1e3 for ns in marks.diff().tolist())


@triton.jit
def _rally(
    mine: tl.tensor, theirs: tl.tensor, marks: tl.tensor, repeats: tl.tensor, serves: tl.tensor, machine: tl.constexpr
) -> None:
    """One warp. The trips before the first mark aren't timed: they wait for the other end to start."""
    deadline, trip, patient = vendor.now_ns(machine) + _TIMEOUT_NS, 0, True
    while patient & (trip < (repeats + 1) * _TRIPS):
        trip += 1
        if serves != 0:
            vendor.write_outside(machine, theirs, trip)
        tries = 0
        while patient & (vendor.read_outside(machine, mine, patient) < trip):
            tries += 1
            if tries % _TRIES_PER_CHECK == 0:
                patient = vendor.now_ns(machine) < deadline
        if serves == 0:
            vendor.write_outside(machine, theirs, trip)
        if patient & (trip % _TRIPS == 0):
            tl.store(marks + trip // _TRIPS - 1, vendor.now_ns(machine))
