"""Measure the wiring, bandwidth and latency of the links between GPUs, and between each GPU and the host."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import combinations
from pathlib import Path
from statistics import median

import torch

from kogtune.probes.gpu import flags, transfers
from kogtune.probes.gpu.harness import Gpu, probing
from kogtune.probes.gpu.transfers import End, Flow
from kogtune.probes.identity import Device, are_peers, attachment, wiring
from kogtune.probes.readings import Wiring
from kogtune.probes.results import HOST, AllReduce, Figure, Link, Links, Port, Skipped, attempt

_ALONE = Skipped("only one GPU is visible")
_NO_KERNEL = Skipped("the host runs no kernel")
_NO_PEER_ACCESS = Skipped("no peer access")
_COPY_FAILED = Skipped("a plain copy failed, so no kernel was risked")
_NUMA_NODES = Path("/sys/devices/system/node")
_SLOW_FRACTION, _SLOW_FLAG_RATIO = 0.7, 2.0  # against the median of the other links

Outcome = Figure | Skipped


def measure_links(devices: Sequence[Device], quick: bool, all_reduce: Callable[[], AllReduce]) -> Links:
    """Measure every link. The caller supplies `all_reduce`, so that it can isolate NCCL, which may hang."""
    with ExitStack() as stack:
        gpus = [stack.enter_context(probing(device, quick)) for device in devices]
        host, ports = [], []
        for gpu in gpus:
            gpu.preload([transfers.kernel(), flags.kernel(gpu)])
            with _on_numa_node(attachment(gpu.device).numa_node):
                host += measure_pair(gpu, None)
            # An idle PCIe link drops to a slower generation, so read its state after the transfers.
            ports.append(Port(gpu.address, gpu.device.name, gpu.device.uuid, attachment(gpu.device)))
        peers = tuple(link for one, other in combinations(gpus, 2) for link in measure_pair(one, other))
    to_host, from_host = ([link for link in host if (link.target == HOST) == way] for way in (True, False))
    slow = tuple(sentence for links in (peers, to_host, from_host) for sentence in slow_links(links))
    return Links(tuple(ports), tuple(host), peers or _ALONE, attempt(all_reduce) if peers else _ALONE, slow)


def measure_pair(gpu: Gpu, other: End) -> list[Link]:
    """Measure both directions of a link. Without peer access, the driver routes copies through host memory."""
    directions = (gpu, other), (other, gpu)

    def one_way(source: End, target: End, driver: End, by_kernel: bool) -> Outcome:
        if driver is None:
            return _NO_KERNEL
        return attempt(lambda: transfers.rates([Flow(source, target, driver, by_kernel)])[0])

    def both_ways(by_kernel: bool) -> Sequence[Outcome]:
        found = attempt(lambda: transfers.rates([Flow(one, to, one or gpu, by_kernel) for one, to in directions]))
        return (found, found) if isinstance(found, Skipped) else found

    # The copy engine is measured first, because torch enables peer access on the first copy.
    copies = [one_way(source, target, source or gpu, by_kernel=False) for source, target in directions]
    figures = [copies, both_ways(by_kernel=False)]
    if other and not are_peers(gpu.device, other.device):
        figures += 4 * [(_NO_PEER_ACCESS, _NO_PEER_ACCESS)]
    elif other and any(isinstance(copy, Skipped) for copy in copies):  # a kernel fault would break every later probe
        figures += 4 * [(_COPY_FAILED, _COPY_FAILED)]
    else:
        flag = attempt(flags.between_gpus, gpu, other) if other else attempt(flags.with_host, gpu)
        figures += [
            [one_way(source, target, source, by_kernel=True) for source, target in directions],
            [one_way(source, target, target, by_kernel=True) for source, target in directions],
            both_ways(by_kernel=True),
            (flag, flag),
        ]
    return [
        Link(_name(source), _name(target), _wiring(source, target), *(figure[way] for figure in figures))
        for way, (source, target) in enumerate(directions)
    ]


def slow_links(links: Sequence[Link]) -> Iterator[str]:
    """Yield a sentence for each link that is much slower than the median of the others."""
    for link in links:
        causes = []
        for name in ("copy_engine", "kernel_write", "kernel_read"):
            ours, usual = _against_others(link, links, f"{name}_gb_per_s")
            if ours < _SLOW_FRACTION * usual:
                causes.append(f"{name.replace('_', ' ')} {ours:,.1f} GB/s against {usual:,.1f}")
        ours, usual = _against_others(link, links, "flag_round_trip_us")
        if ours > _SLOW_FLAG_RATIO * usual:
            causes.append(f"flag round trip {ours:,.1f} us against {usual:,.1f}")
        if causes:
            yield f"{link.source} to {link.target} is well below its peers: {'; '.join(causes)}"


def _against_others(link: Link, links: Sequence[Link], figure: str) -> tuple[float, float]:
    """Return this link's figure and the median of the other links', or zeros if either is missing."""
    ours, others = getattr(link, figure), (getattr(other, figure) for other in links if other is not link)
    theirs = [found.median for found in others if isinstance(found, Figure)]
    return (ours.median, median(theirs)) if isinstance(ours, Figure) and theirs else (0.0, 0.0)


@contextmanager
def _on_numa_node(node: int | None) -> Iterator[None]:
    """Run on this NUMA node's CPUs, so pinned memory is allocated there. From another socket a link looks slow."""
    allowed = os.sched_getaffinity(0)
    local = {int(cpu.name.removeprefix("cpu")) for cpu in _NUMA_NODES.glob(f"node{node}/cpu[0-9]*")}
    torch._C._host_emptyCache()  # or torch would reuse the pinned memory of the previous GPU
    os.sched_setaffinity(0, allowed & local or allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def _name(end: End) -> str:
    return end.address if end else HOST


def _wiring(source: End, target: End) -> Wiring:
    return wiring(source.device, target.device) if source and target else Wiring()
