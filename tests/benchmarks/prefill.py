"""Times a prompt's prefill on one NVIDIA GPU, with the model's own weights and with each `--quantize`.

    python -m tests.benchmarks.prefill [MODEL] [--tokens N ...] [--max-batch N ...] [--quantize [FORMAT ...]]

It replays the CUDA graphs that the monokernel backends prefill with, and compiles no monokernel. `--max-batch` decides
the size of a chunk. Each time is the median of warm runs, and is followed by its ratio to the first.
`--quantize` with no format times only the model's own weights, which saves loading a large model again.
"""

import argparse
import time
from dataclasses import replace
from statistics import median

import torch

from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.reference.graphs import GraphedPrefill
from kogtune.kernels.formats import ROUNDED_FORMATS
from tests.benchmarks.decode import free_memory

RUNS = 5


def run_ms(graphs, token_ids):
    started = time.perf_counter()
    graphs.prefill(TokenRun(token_ids))
    torch.cuda.synchronize()
    return (time.perf_counter() - started) * 1e3


def measure(model, quantize, token_counts, max_batches):
    """Return the milliseconds for each `max_batch` and number of tokens."""
    target = resolve(Options(model, "cuda", "torch", max_context=max(token_counts), quantize=quantize))
    transformer, times = target.load()[0]._model, {}
    for max_batch in max_batches:
        graphs = GraphedPrefill(transformer, replace(target.placement, max_batch=max_batch).prefill_chunk)
        for tokens in token_counts:
            token_ids = torch.randint(target.placement.spec.dims.vocab, [tokens]).tolist()
            run_ms(graphs, token_ids)  # compiles and captures
            times[max_batch, tokens] = median(run_ms(graphs, token_ids) for _ in range(RUNS))
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="shape:qwen3-8b")
    parser.add_argument("--tokens", type=int, nargs="+", default=[64, 4096])
    parser.add_argument("--max-batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--quantize", nargs="*", choices=list(ROUNDED_FORMATS), default=list(ROUNDED_FORMATS))
    arguments, columns = parser.parse_args(), {}
    torch.manual_seed(0)
    for quantize in (None, *arguments.quantize):
        columns[quantize] = measure(arguments.model, quantize, arguments.tokens, arguments.max_batch)
        free_memory()
    print(f"{arguments.model} on {torch.cuda.get_device_name()}, in ms")
    print("|", " | ".join(("max_batch", "Tokens", "As stored", *arguments.quantize)), "|")
    for (max_batch, tokens), plain in columns.pop(None).items():
        cells = (f"{it[max_batch, tokens]:.1f} ({it[max_batch, tokens] / plain:.2f}x)" for it in columns.values())
        print("|", " | ".join((str(max_batch), f"{tokens:,}", f"{plain:.1f}", *cells)), "|")
