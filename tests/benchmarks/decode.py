"""Prints this card's rows of the decode table in docs/benchmarks.md. Each config must keep the accuracy rule.

With `--quantize fp8` or `--quantize int4`, it prints that format's rows instead. `--only TEXT` keeps the rows whose
name, such as `qwen3-30b-a3b 64/1024`, has that text. `--layers N` tunes and checks N layers, and times the whole model.
"""

import argparse
import gc
import json
import subprocess
import sys
from dataclasses import replace

import torch

from kogtune.bench.run import bench
from kogtune.bench.workload import Workload
from kogtune.db.store import Store
from kogtune.engine.loader.target import Options
from kogtune.tuner.trial import TrialRunner

BACKEND = "hopper"
SHORT = Workload(32, 128)
ROWS = {
    "H100": [
        ("smollm2-135m", SHORT),
        ("qwen3-0.6b", SHORT),
        ("llama-3.2-1b", SHORT),
        ("llama-3.2-1b", Workload(8192, 128)),
        ("llama-3.2-1b", Workload(32768, 128)),
        ("qwen3-8b", Workload(64, 1024)),
        ("qwen3-30b-a3b", Workload(64, 1024)),
        ("qwen3-30b-a3b", Workload(32768, 128)),
        ("qwen3.5-0.8b", Workload(64, 1024)),
        ("qwen3.5-27b", Workload(64, 1024)),
        ("gpt-oss-20b", Workload(64, 1024)),
        ("gpt-oss-120b", Workload(64, 1024)),
        ("gpt-oss-120b", Workload(32768, 128)),
        ("gemma-4-26b-a4b", Workload(64, 1024)),
        ("gemma-4-31b", Workload(64, 1024)),
    ],
    "H200": [
        ("smollm2-135m", SHORT),
        ("qwen3-0.6b", SHORT),
        ("llama-3.2-1b", SHORT),
        ("qwen3-32b", Workload(64, 256)),
        ("qwen3-30b-a3b", Workload(64, 1024)),
    ],
}
QUANTIZED_ROWS = {
    "fp8": {
        "H100": [
            ("llama-3.2-1b", SHORT),
            ("qwen3-8b", Workload(64, 1024)),
            ("qwen3-30b-a3b", Workload(64, 1024)),
            ("qwen3.5-27b", Workload(64, 1024)),
            ("qwen3.5-27b", Workload(32768, 128)),
            ("qwen3.5-35b-a3b", Workload(64, 1024)),
        ],
        "H200": [("qwen3-32b", Workload(64, 256))],
    },
    "int4": {
        "H100": [
            ("qwen3-8b", Workload(64, 1024)),
            ("qwen3-32b", Workload(64, 256)),
            ("qwen3.5-27b", Workload(64, 1024)),
        ]
    },
}
RUNS, LONG_RUNS, LONG_REPLY = 5, 3, 256


def tune(model, quantize, workload, layers):
    arguments = "tune", model, "--backend", BACKEND, "--context", str(workload.context)
    arguments += ("--quantize", quantize) if quantize else ()
    arguments += ("--layers", str(layers)) if layers else ()
    subprocess.run((sys.executable, "-P", "-m", "kogtune", *arguments), stdout=sys.stderr, check=True)


def measure(model, quantize, workload, baseline, layers):
    options = Options(model, backend=BACKEND, max_context=workload.context, quantize=quantize)
    runs = RUNS if workload.new_tokens < LONG_REPLY else LONG_RUNS
    figures = bench(options, Store(), workload, runs, baseline, placement=False, trace=None)
    free_memory()
    trial = TrialRunner(replace(options, layers=layers), Workload(workload.context - 2, 2))(figures["config"], runs=1)
    free_memory()
    if trial.outcome != "ok":
        sys.exit(f"{model} is {trial.outcome}: {trial.detail}")
    return figures


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def row(shape, card, figures):
    baseline = figures["baseline"] or {"reason": "not timed"}
    cells = (
        f"`{shape}`" + (f", {figures['quantization']}" if figures["quantization"] else ""),
        card,
        "{prompt_tokens:,}/{new_tokens:,}".format_map(figures),
        "**{tokens_per_s:,.1f}**".format_map(figures),
        f"{min(figures['runs']):,.1f} to {max(figures['runs']):,.1f}",
        f"{figures['bytes_per_token'] / 1e9:.3f}",
        "{ceiling_fraction:.1%}".format_map(figures),
        baseline.get("reason") or f"{baseline['tokens_per_s']:,.1f}",
    )
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", action="store_true", help="run `kogtune tune` for each row first")
    parser.add_argument("--baseline", action="store_true", help="also time transformers under torch.compile")
    parser.add_argument("--quantize", choices=QUANTIZED_ROWS, help="time the rows of this format")
    parser.add_argument("--only", default="", metavar="TEXT", help="keep the rows whose name has this text")
    parser.add_argument("--layers", type=int, metavar="N", help="tune and check the accuracy on N layers")
    arguments = parser.parse_args()
    rows = QUANTIZED_ROWS.get(arguments.quantize, ROWS)
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    card = next((card for card in rows if card in name), None)
    if card is None:
        sys.exit(f"The table is for an {' or '.join(rows)}, and this host has {name}.")
    kept = [(shape, it) for shape, it in rows[card] if arguments.only in f"{shape} {it.prompt_tokens}/{it.new_tokens}"]
    if not kept:
        sys.exit(f"No row for an {card} has {arguments.only!r} in its name.")
    for shape, workload in kept:
        if arguments.tune:
            tune(f"shape:{shape}", arguments.quantize, workload, arguments.layers)
        figures = measure(f"shape:{shape}", arguments.quantize, workload, arguments.baseline, arguments.layers)
        print(json.dumps(figures), file=sys.stderr)
        print(row(shape, card, figures), flush=True)
