"""Prints the table of decoding speeds in docs/benchmarks.md. Each config must keep the accuracy rule.

`--only TEXT` keeps the rows whose name, such as `portable qwen3-8b int4 64/1024 x1`, has that text.
"""

import argparse
import gc
import json
import subprocess
import sys
from dataclasses import dataclass, replace

import torch

from kogtune.bench.run import bench
from kogtune.bench.workload import Workload
from kogtune.db.store import Store
from kogtune.engine.loader.target import Options, resolve
from kogtune.probing import stored_or_probed
from kogtune.tuner.prediction import predicted_speed
from kogtune.tuner.trial import TrialRunner
from tests.benchmarks.vllm_peer import vllm_speeds

SHORT, REPLY = Workload(32, 128), Workload(64, 1024)
AT_8K, AT_32K = Workload(8192, 128), Workload(32768, 128)
HEADER = [
    "Shape",
    "Weights",
    "Kernel",
    "Requests",
    "Tokens in/out",
    "Tokens/s",
    "Runs",
    "Of the ceiling",
    "Predicted",
    "vLLM",
]
BYTES_FOR_MORE_RUNS = 7e12  # a reply that reads more than this takes seconds, and varies by less than 0.5%


@dataclass(frozen=True)
class Row:
    shape: str
    workload: Workload
    quantize: str | None = None
    requests: int = 1
    backend: str = "hopper"
    layers: int | None = None  # a large model is tuned and checked on this many, and timed whole

    @property
    def name(self):
        return f"{self.backend} {self.work}"

    @property
    def work(self):
        lengths = f"{self.workload.prompt_tokens}/{self.workload.new_tokens}"
        return " ".join(filter(None, (self.shape, self.quantize, lengths, f"x{self.requests}")))

    @property
    def options(self):
        chosen = {"backend": self.backend, "quantize": self.quantize, "max_batch": self.requests}
        return Options(f"shape:{self.shape}", max_context=self.workload.context, **chosen)


ROWS = [
    Row("smollm2-135m", SHORT),
    Row("qwen3-0.6b", SHORT),
    *(Row("llama-3.2-1b", workload) for workload in (SHORT, AT_8K, AT_32K)),
    Row("llama-3.2-1b", SHORT, "fp8"),
    Row("llama-3.2-1b", Workload(32, 512), requests=8),
    *(Row("qwen3-8b", REPLY, quantize) for quantize in (None, "fp8", "int4")),
    *(Row("qwen3-8b", REPLY, quantize, requests=8) for quantize in (None, "fp8")),
    *(Row("qwen3-32b", Workload(64, 256), quantize) for quantize in (None, "fp8", "int4")),
    *(Row("qwen3-30b-a3b", workload, layers=4) for workload in (REPLY, AT_32K)),
    Row("qwen3-30b-a3b", REPLY, "fp8", layers=4),
    Row("qwen3-30b-a3b", REPLY, requests=8, layers=4),
    Row("qwen3.5-0.8b", REPLY),
    *(Row("qwen3.5-27b", REPLY, quantize, layers=4) for quantize in (None, "fp8", "int4")),
    Row("qwen3.5-27b", AT_32K, "fp8", layers=4),
    Row("qwen3.5-27b", REPLY, "fp8", requests=8, layers=4),
    Row("qwen3.5-35b-a3b", REPLY, "fp8", layers=4),
    Row("gpt-oss-20b", REPLY, layers=4),
    *(Row("gpt-oss-120b", workload, layers=4) for workload in (REPLY, AT_32K)),
    *(Row(shape, REPLY, layers=6) for shape in ("gemma-4-26b-a4b", "gemma-4-31b")),
    *(Row("llama-3.2-1b", workload, backend="portable") for workload in (SHORT, AT_8K)),
    Row("llama-3.2-1b", Workload(32, 512), requests=8, backend="portable"),
    Row("qwen3-8b", REPLY, "int4", backend="portable"),
    Row("qwen3-30b-a3b", REPLY, backend="portable", layers=4),
]


def tune(row):
    arguments = "tune", f"shape:{row.shape}", "--backend", row.backend, "--context", str(row.workload.context)
    arguments += "--max-batch", str(row.requests)
    arguments += ("--quantize", row.quantize) if row.quantize else ()
    arguments += ("--layers", str(row.layers)) if row.layers else ()
    subprocess.run((sys.executable, "-P", "-m", "kogtune", *arguments), stdout=sys.stderr, check=True)


def measure(row, baseline=False):
    target = resolve(row.options, check_memory=False)
    is_long = target.placement.spec.dims.streamed_bytes(2) * row.workload.new_tokens > BYTES_FOR_MORE_RUNS
    runs = 1 if is_long or row.workload == AT_32K else 3 if row.workload.new_tokens > SHORT.new_tokens else 5
    figures = bench(row.options, Store(), row.workload, runs, baseline, False, None, row.requests)
    free_memory()
    return figures


def predicted(row, config, probes):
    """Return what `kogtune lookup` predicts for the middle of the reply."""
    middle = row.workload.prompt_tokens + row.workload.new_tokens // 2
    return predicted_speed(resolve(row.options, check_memory=False), probes, middle, config)


def check_accuracy(row, config):
    trial = TrialRunner(replace(row.options, layers=row.layers), Workload(row.workload.context - 2, 2))(config, runs=1)
    free_memory()
    if trial.outcome != "ok":
        sys.exit(f"{row.name} is {trial.outcome}: {trial.detail}")


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def cells(row, figures, prediction, vllm_speed):
    speed, runs = figures["tokens_per_s"], figures["runs"]
    return (
        f"`{row.shape}`",
        (figures["quantization"] or "bf16").partition("-")[0],
        row.backend,
        str(row.requests),
        "{prompt_tokens:,}/{new_tokens:,}".format_map(figures),
        f"**{speed:,.1f}**",
        f"{min(runs):,.1f} to {max(runs):,.1f}" if len(runs) > 1 else "one",
        "{ceiling_fraction:.1%}".format_map(figures),
        f"{prediction / speed - 1:+.0%}".replace("-", "\N{MINUS SIGN}"),
        f"{vllm_speed:,.1f}" if vllm_speed else "",
    )


def line(cells):
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", action="store_true", help="run `kogtune tune` for each row first")
    parser.add_argument("--baseline", action="store_true", help="add transformers' speed to the JSON on stderr")
    parser.add_argument("--only", default="", metavar="TEXT", help="keep the rows whose name has this text")
    parser.add_argument("--vllm", metavar="PYTHON", help="also time the vLLM that this interpreter has installed")
    arguments = parser.parse_args()
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    if "H100" not in name and "H200" not in name:
        sys.exit(f"The table is for an H100 or H200, and this host has {name}.")
    if not (kept := [row for row in ROWS if arguments.only in row.name]):
        sys.exit(f"No row has {arguments.only!r} in its name.")
    free_bytes, _ = torch.cuda.mem_get_info()
    vllm = vllm_speeds(arguments.vllm, kept, free_bytes) if arguments.vllm else {}
    probes = stored_or_probed(resolve(kept[0].options).placement.device, Store())
    print(line(HEADER), "|---" * len(HEADER) + "|", sep="\n")
    for row in kept:
        if arguments.tune:
            tune(row)
        figures = measure(row, arguments.baseline and row.requests == 1)
        check_accuracy(row, figures["config"])
        print(json.dumps(figures), file=sys.stderr)
        print(line(cells(row, figures, predicted(row, figures["config"], probes), vllm.get(row.work))), flush=True)
