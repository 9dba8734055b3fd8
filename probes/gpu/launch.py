"""Measure kernel launch overhead: the cost of synchronising by ending one kernel and starting another."""

import time
from statistics import median

import torch
import triton
import triton.language as tl

from kogtune.probes.gpu.harness import Gpu, Kernel, Work
from kogtune.probes.results import Figure, LaunchCost

_LAUNCHES = 100


def kernel() -> Kernel:
    return Kernel(_nothing, {"unused": "i32"}, warps=4)


def measure(gpu: Gpu) -> LaunchCost:
    launcher = gpu.launcher(kernel(), gpu.units)

    def launch() -> None:
        launcher(0)

    def round_trip_us() -> float:
        start = time.perf_counter()
        launch()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6

    def each_us(all_launches: Work) -> Figure:
        return Figure.of(us / _LAUNCHES for us in gpu.time_us(all_launches, gated=True))

    figures = {
        "round_trip_us": Figure.of(median(round_trip_us() for _ in range(_LAUNCHES)) for _ in range(gpu.repeats)),
        "in_graph_us": each_us(_graph(_many(launch)).replay),
        "in_stream_us": each_us(_many(launch)),
        "between_graphs_us": each_us(_many(_graph(launch).replay)),
    }
    medians = {name: figure.median for name, figure in figures.items()}
    spreads = {name: figure.spread for name, figure in figures.items()}
    return LaunchCost(**medians, spreads=spreads, conditions=gpu.conditions())


def _many(work: Work) -> Work:
    return lambda: [work() for _ in range(_LAUNCHES)]


def _graph(work: Work) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # By default, every capture in a process shares one stream, on whichever GPU captured first.
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        work()
    return graph


@triton.jit
def _nothing(unused: tl.tensor) -> None:
    pass
