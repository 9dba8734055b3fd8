"""Time four grid barrier protocols. In each round, every CTA publishes its share of a vector and reads all of it.

All four are written the same way in plain Triton, so that their costs can be compared on any GPU.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch
import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.common.sync.routes import RouteShape, find_routes
from kogtune.kernels.common.sync.words import TAG_BITS, TAG_MASK, next_tag
from kogtune.kernels.compiler import Constants
from kogtune.kernels.hardware import PAGE_WORDS
from kogtune.kernels.portable.exchange import PortableExchange
from kogtune.probes.chiplets import Chiplets
from kogtune.probes.gpu.harness import LINE_WORDS, TIMEOUT_MS, Gpu, Kernel
from kogtune.probes.gpu.load import under_load
from kogtune.probes.gpu.locality import aligned_zeros, map_pages
from kogtune.probes.results import Placing, SyncCost

PROTOCOLS = "counter", "two-level", "sentinel", "tagged"
_PAYLOADS = 256, 2048, 8192  # words; with the smallest, the buffers and counters fit in one page
_FEW = 32  # a number of CTAs that fits in any one chiplet
_ROUNDS = 500
_MEMORY_PAGES = 128
_THREADS = tl.constexpr(256)
_LEAF = tl.constexpr(8)  # the CTAs that share one first-level counter in the two-level protocol
_LINE_WORDS = tl.constexpr(LINE_WORDS)
_SENTINEL = tl.constexpr(-1)  # a NaN


@dataclass(frozen=True)
class _Build(Constants):
    protocol: str
    words: int
    routes: RouteShape
    backoff_ns: int = 0


@dataclass(frozen=True)
class _Participants:
    """Which CTAs take part. CTAs join in the order they start, until their site's group has `quota` of them."""

    placement: Placing
    count: int
    quota: int
    site_groups: torch.Tensor
    memory: torch.Tensor


def kernels(gpu: Gpu) -> list[Kernel]:
    return [_kernel(gpu, protocol, words) for words in _payloads(gpu) for protocol in PROTOCOLS]


def measure(gpu: Gpu) -> tuple[SyncCost, ...]:
    cases = list(product(_cases(gpu), PROTOCOLS))

    def costs(loaded: bool) -> list[SyncCost]:
        return [_cost(gpu, protocol, words, ctas, loaded) for (words, ctas), protocol in cases]

    return *costs(loaded=False), *under_load(gpu, lambda: costs(loaded=True))[0]


def _payloads(gpu: Gpu) -> tuple[int, ...]:
    return _PAYLOADS[:1] if gpu.quick else _PAYLOADS


def _kernel(gpu: Gpu, protocol: str, words: int) -> Kernel:
    pointers = dict.fromkeys(("memory", "control", "site_groups"), "*i32")
    numbers = dict.fromkeys(("participants", "quota", "rounds", "timeout_ms"), "i32")
    build = _Build(protocol, words, RouteShape(1, 1, gpu.machine))
    return Kernel(_exchange_rounds, pointers | numbers | {"build": build}, _THREADS.value // gpu.machine.warp_size)


def _cases(gpu: Gpu) -> Iterator[tuple[int, _Participants]]:
    """Yield the payload in words and the participants of each case."""
    memory, most = aligned_zeros(gpu, _MEMORY_PAGES * PAGE_WORDS), min(gpu.power_of_two_units, _PAYLOADS[0])
    chiplets = map_pages(gpu, memory)
    counts = sorted({count for count in (_LEAF.value, _FEW, most) if _LEAF.value <= count <= most})
    for words, count in product(_payloads(gpu), counts):
        yield words, _Participants("none", count, count, gpu.zeros(vendor.SITES.value), memory)
    if isinstance(chiplets, Chiplets) and _FEW % chiplets.count == 0 and 0 in chiplets.homes:
        groups = [chiplets.site_groups.get(site, 0) for site in range(vendor.SITES.value)]
        # The page is near group 0. In the "within" case, the other groups' CTA indices are too high to take part.
        page = memory[chiplets.homes.tolist().index(0) * PAGE_WORDS :][:PAGE_WORDS]
        few = min(_FEW, 1 << min(map(chiplets.groups.tolist().count, range(chiplets.count))).bit_length() - 1)
        if few >= _LEAF.value:
            yield _PAYLOADS[0], _Participants("within", few, few, memory.new_tensor(groups), page)
            yield _PAYLOADS[0], _Participants("across", few, few // chiplets.count, memory.new_tensor(groups), page)


def _cost(gpu: Gpu, protocol: str, words: int, ctas: _Participants, loaded: bool) -> SyncCost:
    launch, control = gpu.launcher(_kernel(gpu, protocol, words), gpu.units), gpu.zeros(2 * LINE_WORDS)
    numbers = ctas.count, ctas.quota, _ROUNDS, TIMEOUT_MS

    def run() -> None:
        control[1:].zero_()  # all but the abort flag
        ctas.memory.fill_(_SENTINEL.value if protocol == "sentinel" else 0)
        launch(ctas.memory, control, ctas.site_groups, *numbers)

    took = gpu.figure(us / _ROUNDS for us in gpu.time_us(run))
    if control[0].item():
        raise RuntimeError(f"a {protocol} barrier timed out, or let stale words through")
    return SyncCost(protocol, ctas.count, words, took.median, took.spread, took.conditions, loaded, ctas.placement)


@triton.jit
def _exchange_rounds(
    memory: tl.tensor,  # three buffers, then the counters, each on a line of its own
    control: tl.tensor,  # the abort flag, and on the next line the number of CTAs that each group has started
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
    arrival = tl.atomic_add(control + _LINE_WORDS + group, 1)
    cta = group * quota + arrival
    if (arrival < quota) & (cta < participants):
        # Triton replicates a tensor that has fewer elements than threads, and every replica would store the words.
        share, index = build.words // participants, tl.arange(0, max(build.words // _LEAF, _THREADS))
        mine, everyone = cta * share + index, tl.arange(0, build.words)
        tag, wrong = 1, 0
        for turn in range(rounds):
            buffer = turn % 3 * build.words
            exchange.publish(buffer + mine, index * 0 + (turn + wrong << TAG_BITS), tag, index < share)
            if build.protocol == "sentinel":
                seen = _await_non_sentinel(exchange, memory + buffer + everyone)
                # Every CTA has read the last round's buffer. Its reset must be visible before the next round's words.
                vendor.publish(machine, memory + (turn + 2) % 3 * build.words + mine, index < share, _SENTINEL)
                exchange.fence()
            else:
                if build.protocol != "tagged":
                    _arrive_and_wait(exchange, cta, participants, turn + 1)
                addresses = exchange.routes.to_poll(buffer + everyone)
                seen = exchange.start_read(addresses, tag, everyone >= 0)
                seen = exchange.finish_read(addresses, seen, tag, TAG_MASK)
            wrong |= tl.max((seen >> TAG_BITS != turn).to(tl.int32))
            tag = next_tag(tag)
        tl.atomic_max(control, wrong)


@triton.jit
def _await_non_sentinel(exchange: PortableExchange, pointers: tl.tensor) -> tl.tensor:
    words = vendor.poll(exchange.machine, pointers, tl.full(pointers.shape, 1, tl.int1), _SENTINEL)
    tries, deadline, may_retry = 0, tl.cast(0, tl.int64), True
    while may_retry & (tl.min(words) == _SENTINEL):
        tries, deadline, may_retry = exchange.retry(tries, deadline)
        words = vendor.poll(exchange.machine, pointers, words == _SENTINEL, words)
    return words


@triton.jit
def _arrive_and_wait(exchange: PortableExchange, cta: tl.tensor, participants: tl.tensor, rounds: tl.tensor) -> None:
    tl.debug_barrier()  # so that one thread's release covers the whole CTA's stores
    if exchange.config.protocol == "counter":
        tl.atomic_add(exchange.counter, 1, sem="release")
    else:  # the last CTA to reach a first-level counter adds to the root counter for all of them
        leaf = exchange.counter + (1 + cta // _LEAF) * _LINE_WORDS
        if tl.atomic_add(leaf, 1, sem="acq_rel") == rounds * _LEAF - 1:
            tl.atomic_add(exchange.counter, _LEAF, sem="release")
    tries, deadline, waiting = 0, tl.cast(0, tl.int64), True
    while waiting:
        waiting = tl.atomic_add(exchange.counter, 0, sem="acquire") < rounds * participants
        if waiting:
            tries, deadline, waiting = exchange.retry(tries, deadline)
