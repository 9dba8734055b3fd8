"""Four ways for programs to swap a vector: each publishes its share, then waits for all of it.

They are written alike, in plain Triton, so that their costs compare on any GPU.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch
import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.common.sync.routes import PAGE_WORDS, RouteShape, find_routes
from kogtune.kernels.common.sync.words import TAG_BITS, next_tag
from kogtune.kernels.compiler import Constants
from kogtune.kernels.portable.exchange import PortableExchange
from kogtune.probes.chiplets import Chiplets
from kogtune.probes.gpu.harness import LINE_WORDS, TIMEOUT_MS, Gpu, Kernel
from kogtune.probes.gpu.load import under_load
from kogtune.probes.gpu.locality import aligned_zeros, map_pages
from kogtune.probes.results import Placing, SyncCost

PROTOCOLS = "counter", "two-level", "sentinel", "tagged"
_PAYLOADS = 256, 2048, 8192  # words; with the least, buffers and counters fit one page
_FEW = 32  # participants that any chiplet has room for
_ROUNDS = 500
_MEMORY_PAGES = 128
_THREADS = tl.constexpr(256)
_LEAF = tl.constexpr(8)  # participants that share a counter of the first level
_LINE_WORDS = tl.constexpr(LINE_WORDS)
_SENTINEL = tl.constexpr(-1)  # a NaN


@dataclass(frozen=True)
class _Build(Constants):
    protocol: str
    words: int
    routes: RouteShape
    backoff_ns: int = 0


@dataclass(frozen=True)
class _Seating:
    """Who takes part. Programs are seated as they arrive, until their site's group has its quota."""

    placement: Placing
    participants: int
    quota: int
    site_groups: torch.Tensor
    memory: torch.Tensor


def kernels(gpu: Gpu) -> list[Kernel]:
    return [_kernel(gpu, protocol, words) for words in _payloads(gpu) for protocol in PROTOCOLS]


def measure(gpu: Gpu) -> tuple[SyncCost, ...]:
    cases = list(product(_seatings(gpu), PROTOCOLS))

    def costs(loaded: bool) -> list[SyncCost]:
        return [_cost(gpu, protocol, words, seating, loaded) for (words, seating), protocol in cases]

    return *costs(loaded=False), *under_load(gpu, lambda: costs(loaded=True))[0]


def _payloads(gpu: Gpu) -> tuple[int, ...]:
    return _PAYLOADS[:1] if gpu.quick else _PAYLOADS


def _kernel(gpu: Gpu, protocol: str, words: int) -> Kernel:
    pointers = dict.fromkeys(("memory", "control", "site_groups"), "*i32")
    numbers = dict.fromkeys(("participants", "quota", "rounds", "timeout_ms"), "i32")
    build = _Build(protocol, words, RouteShape(1, 1, gpu.machine))
    return Kernel(_swap, pointers | numbers | {"build": build}, _THREADS.value // gpu.machine.warp_size)


def _seatings(gpu: Gpu) -> Iterator[tuple[int, _Seating]]:
    memory, most = aligned_zeros(gpu, _MEMORY_PAGES * PAGE_WORDS), min(gpu.even_units, _PAYLOADS[0])
    chiplets = map_pages(gpu, memory)
    counts = sorted({count for count in (_LEAF.value, _FEW, most) if _LEAF.value <= count <= most})
    for words, count in product(_payloads(gpu), counts):
        yield words, _Seating("none", count, count, gpu.zeros(vendor.SITES.value), memory)
    if isinstance(chiplets, Chiplets) and _FEW % chiplets.count == 0 and 0 in chiplets.homes:
        groups = [chiplets.site_groups.get(site, 0) for site in range(vendor.SITES.value)]
        # The page is near group 0. Within it, the other groups' seats lie past the last participant.
        page = memory[chiplets.homes.tolist().index(0) * PAGE_WORDS :][:PAGE_WORDS]
        few = min(_FEW, 1 << min(map(chiplets.groups.tolist().count, range(chiplets.count))).bit_length() - 1)
        if few >= _LEAF.value:
            yield _PAYLOADS[0], _Seating("within", few, few, memory.new_tensor(groups), page)
            yield _PAYLOADS[0], _Seating("across", few, few // chiplets.count, memory.new_tensor(groups), page)


def _cost(gpu: Gpu, protocol: str, words: int, seating: _Seating, loaded: bool) -> SyncCost:
    launch, control = gpu.launcher(_kernel(gpu, protocol, words), gpu.units), gpu.zeros(2 * LINE_WORDS)
    numbers = seating.participants, seating.quota, _ROUNDS, TIMEOUT_MS

    def swap() -> None:
        control[1:].zero_()  # all but the abort flag
        seating.memory.fill_(_SENTINEL.value if protocol == "sentinel" else 0)
        launch(seating.memory, control, seating.site_groups, *numbers)

    took = gpu.figure(us / _ROUNDS for us in gpu.time_us(swap))
    if control[0].item():
        raise RuntimeError(f"a {protocol} barrier timed out, or let stale words through")
    return SyncCost(
        protocol, seating.participants, words, took.median, took.spread, took.conditions, loaded, seating.placement
    )


@triton.jit
def _swap(
    memory: tl.tensor,  # three buffers, then the counters, each on a line of its own
    control: tl.tensor,  # the abort flag, and on the next line the seats that each group has taken
    site_groups: tl.tensor,
    participants: tl.tensor,
    quota: tl.tensor,
    rounds: tl.tensor,
    timeout_ms: tl.tensor,
    build: tl.constexpr,
) -> None:
    machine: tl.constexpr = build.routes.machine
    routes = find_routes(memory, memory, build)
    counter = memory + 3 * build.words
    exchange = PortableExchange(routes, control, counter, tl.program_id(0), timeout_ms, build, machine, _THREADS)
    group = tl.load(site_groups + vendor.site(machine))
    seat = tl.atomic_add(control + _LINE_WORDS + group, 1)
    rank = group * quota + seat
    if (seat < quota) & (rank < participants):
        # With fewer elements than threads, every replica would store its words again.
        share, index = build.words // participants, tl.arange(0, max(build.words // _LEAF, _THREADS))
        mine, everyone = rank * share + index, tl.arange(0, build.words)
        tag, wrong = 1, 0
        for turn in range(rounds):
            buffer = turn % 3 * build.words
            exchange.publish(buffer + mine, index * 0 + (turn + wrong << TAG_BITS), tag, index < share)
            if build.protocol == "sentinel":
                heard = _await_numbers(exchange, memory + buffer + everyone)
                # All have read the last round's buffer. Its reset must land before the next round's words do.
                vendor.publish(machine, memory + (turn + 2) % 3 * build.words + mine, index < share, _SENTINEL)
                exchange.fence()
            else:
                if build.protocol != "tagged":
                    _arrive_and_wait(exchange, rank, participants, turn + 1)
                heard = exchange.settle(buffer + everyone, exchange.peek(buffer + everyone, tag, everyone >= 0), tag)
            wrong |= tl.max((heard >> TAG_BITS != turn).to(tl.int32))
            tag = next_tag(tag)
        tl.atomic_max(control, wrong)


@triton.jit
def _await_numbers(exchange: PortableExchange, pointers: tl.tensor) -> tl.tensor:
    words = vendor.poll(exchange.machine, pointers, tl.full(pointers.shape, 1, tl.int1), _SENTINEL)
    tries, deadline, patient = 0, tl.cast(0, tl.int64), True
    while patient & (tl.min(words) == _SENTINEL):
        tries, deadline, patient = exchange.retry(tries, deadline)
        words = vendor.poll(exchange.machine, pointers, words == _SENTINEL, words)
    return words


@triton.jit
def _arrive_and_wait(exchange: PortableExchange, rank: tl.tensor, participants: tl.tensor, turns: tl.tensor) -> None:
    tl.debug_barrier()  # one thread releases the whole program's stores
    if exchange.config.protocol == "counter":
        tl.atomic_add(exchange.counter, 1, sem="release")
    else:  # the last of each few to arrive speaks for them all
        leaf = exchange.counter + (1 + rank // _LEAF) * _LINE_WORDS
        if tl.atomic_add(leaf, 1, sem="acq_rel") == turns * _LEAF - 1:
            tl.atomic_add(exchange.counter, _LEAF, sem="release")
    tries, deadline, waiting = 0, tl.cast(0, tl.int64), True
    while waiting:
        waiting = tl.atomic_add(exchange.counter, 0, sem="acquire") < turns * participants
        if waiting:
            tries, deadline, waiting = exchange.retry(tries, deadline)
