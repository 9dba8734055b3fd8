"""Time the monokernels' own exchange between CTAs, with no model around it. The tuner and the prediction use this."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kogtune.kernels.common.interfaces import Exchange, Layouts
from kogtune.kernels.common.parameters import COMMON_CHOICES
from kogtune.kernels.common.sync.routes import RouteShape, find_routes
from kogtune.kernels.common.sync.words import TAG_MASK, next_tag
from kogtune.kernels.compiler import Constants
from kogtune.kernels.hopper.exchange import HopperExchange
from kogtune.kernels.hopper.layouts import HopperLayouts
from kogtune.kernels.portable.exchange import PortableExchange
from kogtune.kernels.portable.layouts import PortableLayouts
from kogtune.probes.chiplets import Chiplets
from kogtune.probes.gpu.harness import TIMEOUT_MS, Gpu, Kernel
from kogtune.probes.gpu.load import under_load
from kogtune.probes.gpu.locality import aligned_zeros, map_pages
from kogtune.probes.results import Placing, SyncCost

_WORDS = tl.constexpr(2048)  # a small model's residual
_HEADER_WORDS = tl.constexpr(1024)  # for the abort flag and the counter, each on a line of its own
_WARPS = tl.constexpr(8)
_ROUNDS = 1000


@dataclass(frozen=True)
class _Build(Constants):
    kernel: str
    protocol: str
    programs: int  # CTAs, a power of two; the exchange reads this field by its name in the backends' configs
    routes: RouteShape
    backoff_ns: int = 0


def kernels(gpu: Gpu, copies: int = 1) -> list[Kernel]:
    return list(map(_kernel, _builds(gpu, copies)))


def measure(gpu: Gpu, chiplets: int) -> tuple[SyncCost, ...]:
    """Time each protocol, idle and under load. With several chiplets, also time polling a near and a far copy."""
    cases = [*_shared_cases(gpu), *(_placed_cases(gpu, chiplets) if chiplets > 1 else ())]
    idle = [cost(loaded=False) for cost in cases]
    return *idle, *under_load(gpu, lambda: [cost(loaded=True) for cost in cases])[0]


def _shared_cases(gpu: Gpu) -> Iterator[Callable[..., SyncCost]]:
    for build in _builds(gpu, copies=1):
        yield partial(_cost, gpu, build, "none", aligned_zeros(gpu, build.routes.workspace_words), None)


def _placed_cases(gpu: Gpu, chiplets: int) -> Iterator[Callable[..., SyncCost]]:
    """Yield the cases with a copy of the buffers in each chiplet, or none if the pages' homes are unclear."""
    builds = _builds(gpu, chiplets)
    workspace = aligned_zeros(gpu, builds[0].routes.workspace_words)
    found = map_pages(gpu, workspace)
    if isinstance(found, Chiplets) and found.count == chiplets:
        for build, far in product(builds, (False, True)):
            if table := build.routes.table(found.site_groups, found.homes.tolist(), far):
                yield partial(_cost, gpu, build, "far" if far else "near", workspace, workspace.new_tensor(table))


def _builds(gpu: Gpu, copies: int) -> list[_Build]:
    routes = RouteShape.holding(_HEADER_WORDS.value + 2 * _WORDS.value, copies, gpu.machine)
    names = ("hopper", "portable") if gpu.device.is_hopper else ("portable",)
    protocols = COMMON_CHOICES["protocol"] if copies == 1 else ("tagged",)
    return [_Build(name, protocol, gpu.power_of_two_units, routes) for name in names for protocol in protocols]


def _kernel(build: _Build) -> Kernel:
    signature = {"workspace": "*i32", "table": "*i32", "rounds": "i32", "timeout_ms": "i32", "build": build}
    return Kernel(_hopper_rounds if build.kernel == "hopper" else _portable_rounds, signature, _WARPS.value)


def _cost(
    gpu: Gpu, build: _Build, placement: Placing, workspace: torch.Tensor, table: torch.Tensor | None, loaded: bool
) -> SyncCost:
    launch = gpu.launcher(_kernel(build), build.programs)

    def run() -> None:
        workspace[1:].zero_()  # all but the abort flag
        launch(workspace, table, _ROUNDS, TIMEOUT_MS)

    took = gpu.figure(us / _ROUNDS for us in gpu.time_us(run))
    if workspace[0].item():
        raise RuntimeError(f"a {build.protocol} exchange timed out")
    timing = took.median, took.spread, took.conditions
    return SyncCost(build.protocol, build.programs, _WORDS.value, *timing, loaded, placement, build.kernel)


@triton.jit
def _run_rounds(exchange: "Exchange", layouts: "Layouts", rounds: tl.tensor, build: tl.constexpr) -> None:
    """In each round, every CTA publishes its share of a vector and then reads all of it."""
    share: tl.constexpr = _WORDS // build.programs
    index = layouts.columns(max(share, layouts.threads))  # a smaller tensor would be replicated and stored again
    mine = tl.program_id(0) * share + index
    everyone = layouts.columns(_WORDS)
    tag, seen = 1, 0
    for turn in range(rounds):
        buffer = _HEADER_WORDS + turn % 2 * _WORDS
        exchange.publish(buffer + mine, seen & ~TAG_MASK, tag, index < share)
        exchange.end_phase()
        addresses = exchange.routes.to_poll(buffer + everyone)
        words = exchange.start_read(addresses, tag, everyone >= 0)
        seen = tl.max(exchange.finish_read(addresses, words, tag, TAG_MASK), 0)
        tag = next_tag(tag)


@gluon.jit
def _hopper_rounds(
    workspace: gl.tensor, table: gl.tensor, rounds: gl.tensor, timeout_ms: gl.tensor, build: gl.constexpr
) -> None:
    routes = find_routes(workspace, table, build)
    exchange = HopperExchange(routes, workspace, workspace + _HEADER_WORDS // 2, gl.program_id(0), timeout_ms, build)
    _run_rounds(exchange, HopperLayouts(32 * _WARPS, 32, 1), rounds, build)


@triton.jit
def _portable_rounds(
    workspace: tl.tensor, table: tl.tensor, rounds: tl.tensor, timeout_ms: tl.tensor, build: tl.constexpr
) -> None:
    machine: tl.constexpr = build.routes.machine
    threads: tl.constexpr = machine.warp_size * _WARPS
    routes, counter = find_routes(workspace, table, build), workspace + _HEADER_WORDS // 2
    exchange = PortableExchange(routes, workspace, counter, tl.program_id(0), timeout_ms, build, machine, threads)
    _run_rounds(exchange, PortableLayouts(threads, machine.warp_size), rounds, build)
