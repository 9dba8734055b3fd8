"""Times transformers on the same model. On a GPU it runs under torch.compile, with one CUDA graph for each token."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
import transformers

from kogtune.bench.workload import Workload
from kogtune.engine.loader.target import Target

_WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Baseline:
    method: str
    tokens_per_s: float


@torch.no_grad()
def measure_baseline(target: Target, workload: Workload, runs: int) -> Baseline:
    """Return the median tokens/s of transformers over `runs` warm runs of `workload`.

    The weights are random, which doesn't change the work. The tokens stay on the device, which favours transformers.
    """
    spec, device = target.placement.spec, target.placement.device
    config = transformers.AutoConfig.for_model(**target.source.config)
    with torch.device(device.address):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, spec.dtype))  # type: ignore[no-untyped-call]
        prompt = torch.tensor([workload.prompt(spec.dims.vocab)])
    model.eval()
    cache = transformers.StaticCache(config=config, max_cache_len=workload.context + _WARM_UP_STEPS)
    token = prompt[:, -1:].clone()

    def choose(token_ids: torch.Tensor) -> Any:
        return model(token_ids, past_key_values=cache, logits_to_keep=1).logits[:, -1].argmax(-1, keepdim=True)

    def speed(step: Callable[[], object]) -> float:
        cache.reset()  # type: ignore[no-untyped-call]
        token.copy_(choose(prompt)).cpu()
        start = time.perf_counter()
        for _ in range(workload.new_tokens - 1):
            step()
        token.cpu()  # waits for the device
        return (workload.new_tokens - 1) / (time.perf_counter() - start)

    choose(prompt)  # allocates the cache
    with torch.cuda.device(device.address if device.is_gpu else -1):
        step = _graphed(choose, token) if device.is_gpu else lambda: token.copy_(choose(token))
        _warm_up, *speeds = (speed(step) for _ in range(runs + 1))
    how = "torch.compile and one CUDA graph a token" if device.is_gpu else "eager"
    return Baseline(f"transformers {transformers.__version__}, {how}", median(speeds))


def _graphed(choose: Callable[[torch.Tensor], torch.Tensor], token: torch.Tensor) -> Callable[[], object]:
    """Compile `choose`, and capture one decode step as a CUDA graph. Return the function that replays it."""
    torch.compiler.reset()  # otherwise a second baseline in this process is compiled for dynamic shapes
    # Coordinate descent lets Inductor write its own GEMV kernels for batch 1.
    compiled = torch.compile(choose, options={"coordinate_descent_tuning": True})
    for _ in range(_WARM_UP_STEPS):
        compiled(token)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        token.copy_(compiled(token))
    return graph.replay
